#!/bin/sh
# Builds one architecture-independent Debian package into the folder named by $1.
set -eu
umask 022
mkdir -p "$1"
output=$(realpath "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/tree
private=$tree/usr/lib/swarmhook

mkdir "$work/source"
cp -r swarmhook pyproject.toml README.md "$work/source"
"${PYTHON:-python3}" -m venv "$work/venv"
python=$work/venv/bin/python
"$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
# Pure-Python wheels for the oldest Python that we support run on every later one, on any processor.
bundle() {
    "$python" -m pip install --quiet --no-compile --no-deps --target "$private" \
        --only-binary :all: --platform any --implementation py --abi none --python-version 3.10 "$@"
    rm -rf "${private:?}/bin"
}
bundle --require-hashes --requirement packaging/requirements.txt
bundle "$work"/swarmhook-*.whl
rm -f "$private"/*.dist-info/direct_url.json

entry_point() {
    install -D -m 755 /dev/stdin "$tree/usr/bin/$1" <<SCRIPT
#!/usr/bin/python3 -I
import sys

sys.path.insert(0, "/usr/lib/swarmhook")
from swarmhook.$2 import main

main()
SCRIPT
}
entry_point swarmhook cli.main
entry_point swarmhook-runtime runtime.wrapper
entry_point swarmhook-prestart runtime.prestart

packaged() { (cd "$work" && PYTHONPATH=$private "$python" -B "$@"); }
completion() {
    (export _SWARMHOOK_COMPLETE="$1_source" && packaged -m swarmhook) >"$work/completion"
    install -D -m 644 "$work/completion" "$tree/usr/share/$2"
}
completion bash bash-completion/completions/swarmhook
completion zsh zsh/vendor-completions/_swarmhook
completion fish fish/vendor_completions.d/swarmhook.fish

packaged "$PWD/packaging/manpage.py" >"$work/swarmhook.1"
gzip -9n "$work/swarmhook.1"
install -D -m 644 -t "$tree/usr/share/man/man1" "$work/swarmhook.1.gz"

units=$tree/usr/lib/systemd/system
install -D -m 644 -t "$units" swarmhook/configure/unit_files/*.service
# The only unit that needs no enabling. It does nothing until `swarmhook configure` has run.
mkdir "$units/docker.service.wants"
ln -s ../swarmhook-cdi-wait.service "$units/docker.service.wants"
install -D -m 644 packaging/tmpfiles.conf "$tree/usr/lib/tmpfiles.d/swarmhook.conf"

version=$(packaged -c 'import swarmhook; print(swarmhook.__version__)')
documents=$tree/usr/share/doc/swarmhook
mkdir -p "$documents"
cp -r README.md CHANGELOG.md docs config "$documents"
"$python" packaging/copyright.py "$private" >"$documents/copyright"
date=$(date --rfc-email --utc --date "@${SOURCE_DATE_EPOCH:-$(date +%s)}")
sed "s/@VERSION@/$version/g; s/@DATE@/$date/" packaging/debian/changelog | gzip -9n >"$documents/changelog.gz"

install -D -m 755 -t "$tree/DEBIAN" packaging/debian/postinst packaging/debian/prerm packaging/debian/postrm
sed "s/@VERSION@/$version/; s/@SIZE@/$(du -sk "$tree" | cut -f1)/" packaging/debian/control >"$tree/DEBIAN/control"
chmod -R go-w,a+rX "$tree"
dpkg-deb --root-owner-group -Zxz --build "$tree" "$output/swarmhook_${version}_all.deb"
