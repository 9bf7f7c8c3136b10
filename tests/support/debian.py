"""Debian's packages, unpacked into the cache. Nothing is installed."""

import subprocess

from .cache import cached

_DOWNLOAD = """
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
test -n "$mirror" || { echo "apt has no Debian mirror" >&2; exit 1; }
mkdir -p apt/lists/partial
cd apt
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $0" >private.list
private="-qq -oDir::Etc::sourcelist=$PWD/private.list -oDir::Etc::sourceparts=/dev/null -oDir::State::Lists=$PWD/lists"
private="$private -oDir::Cache=$PWD -oAPT::Sandbox::User=root"
apt-get $private update
apt-get $private download "$@"
for package in *.deb; do dpkg -x "$package" ..; done
cd .. && rm -rf apt
"""


def unpacked(source, *packages):
    """`source` is a release and a component, as in "trixie main"."""

    def download(folder):
        command = ["sh", "-ec", _DOWNLOAD, source, *packages]
        subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)

    return cached("-".join([*source.split(), packages[0]]), download)
