"""Prints the package's copyright file, from the libraries that are installed in the folder given."""

import re
import sys
import textwrap
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions

INTRODUCTION = """\
swarmhook's own files are those in /usr/lib/swarmhook/swarmhook, and all outside /usr/lib/swarmhook.
Its authors hold the copyright to them, and have not chosen a licence.

The rest of /usr/lib/swarmhook is the libraries below, unchanged, each under its own licence."""
# Debian asks that a package point to this text, and not repeat it.
APACHE_TERMS = re.compile(r"Apache License\s+Version 2\.0, January 2004.*?(END OF TERMS AND CONDITIONS|\Z)", re.S)
APACHE_POINTER = "The Apache License, version 2.0. Its text is in /usr/share/common-licenses/Apache-2.0."
LICENCE_FILE = re.compile(r"LICEN[CS]E|COPYING|NOTICE", re.I)


def licence_texts(library: Distribution) -> list[str]:
    files = sorted(library.files or ())
    texts = [file.read_text() for file in files if LICENCE_FILE.match(file.name)]
    if texts:
        return texts
    # nvidia-ml-py has no such file: its licence is the comment that opens its module.
    openings = (re.match(r"(#.*\n)*", file.read_text()) for file in files if file.suffix == ".py")
    return sorted({opening[0] for opening in openings if opening and "Copyright" in opening[0]})


def sections(folder: str) -> Iterator[str]:
    yield INTRODUCTION
    for library in sorted(distributions(path=[folder]), key=lambda library: library.name.lower()):
        if library.name == "swarmhook":
            continue
        texts = licence_texts(library)
        if not texts:
            sys.exit(f"found no licence in {library.name} {library.version}, so it cannot be bundled")
        heading = f"{library.name} {library.version}"
        yield f"\n{heading}\n{'=' * len(heading)}"
        for text in texts:
            yield textwrap.indent(APACHE_TERMS.sub(APACHE_POINTER, text).strip(), "    ")


if __name__ == "__main__":
    print("\n\n".join(sections(sys.argv[1])))
