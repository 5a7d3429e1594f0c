#!/usr/bin/env bash
# Builds DIR/python: aarch64 Linux's Python, with the aarch64 wheels of what .venv holds, which runs under qemu as a
# Neoverse N1. It takes 5 GB, installs nothing outside DIR, and registers no binfmt handler.
# Run it from the checkout on x86-64 Debian 12, once .venv exists:  scripts/arm_python.sh DIR
# DIR/python imports minidist from $CHECKOUT, or else from this checkout.
set -euo pipefail
mkdir -p "$1"
DIR=$(cd "$1" && pwd)
REPO=$PWD
PIP=("$REPO/.venv/bin/python" -m pip --disable-pip-version-check)
cd "$DIR"
mkdir -p apt/lists/partial apt/cache/archives/partial sysroot
: > apt/status

# apt with its own lists and an empty status file: the machine's sources, for any architecture.
apt_for() {
    apt-get -qq -o APT::Architecture="$1" -o APT::Architectures::="$1" -o APT::Sandbox::User="$(id -un)" \
        -o Dir::State::lists="$DIR/apt/lists" -o Dir::State::status="$DIR/apt/status" -o Dir::Cache="$DIR/apt/cache" "${@:2}"
}
if [ ! -x qemu/usr/bin/qemu-aarch64-static ]; then # Unpacked, since installing it would register the handler.
    apt_for amd64 update
    apt_for amd64 download qemu-user-static
    dpkg -x qemu-user-static_*.deb qemu
    rm qemu-user-static_*.deb
fi
if [ ! -x sysroot/usr/bin/python3.11 ]; then
    apt_for arm64 update
    apt_for arm64 install -y --download-only --no-install-recommends python3.11 libstdc++6
    for package in apt/cache/archives/*.deb; do dpkg -x "$package" sysroot; done
fi

# The aarch64 wheel of torch is a CUDA build. It does not import without NVIDIA's libraries, which come as its
# dependencies and are never called.
"${PIP[@]}" list --format=freeze --exclude-editable | sed 's/+.*//' |
    grep -Eiv '^(nvidia|cuda|triton|pip=|mypy=|ruff=)' > requirements.txt
"${PIP[@]}" install -q --upgrade --no-compile --only-binary=:all: --python-version 3.11 --target site \
    --platform=manylinux2014_aarch64 --platform=manylinux_2_{17..36}_aarch64 -r requirements.txt

# oneDNN and cpuinfo read these files, and crash on the host's. qemu looks under -L first.
mkdir -p sysroot/proc
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
    registers=sysroot/sys/devices/system/cpu/cpu$cpu/regs/identification
    mkdir -p "$registers"
    echo 0x00000000413fd0c1 > "$registers/midr_el1"
    printf '%s\t: %s\n' processor "$cpu" BogoMIPS 50.00 \
        Features 'fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x3 'CPU part' 0xd0c 'CPU revision' 1
    echo
done > sysroot/proc/cpuinfo

# With no binfmt handler, a child can start only through this script, so the script is made sys.executable (-0).
cat > python <<END
#!/bin/sh
export PYTHONHOME="$DIR/sysroot/usr" PYTHONPATH="$DIR/site:\${CHECKOUT:-$REPO}" PYTHONPYCACHEPREFIX="$DIR/pyc"
unset PYTHONDONTWRITEBYTECODE # The wheels were installed without bytecode, and compiling torch is slow.
exec "$DIR/qemu/usr/bin/qemu-aarch64-static" -cpu "\${QEMU_CPU:-neoverse-n1}" -L "$DIR/sysroot" -0 "$DIR/python" \\
    "$DIR/sysroot/usr/bin/python3.11" "\$@"
END
chmod +x python
./python -c "import platform, torch; print(platform.machine(), torch.__version__)"
