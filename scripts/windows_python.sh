#!/usr/bin/env bash
# Builds DIR/python: Windows' own Python, with the Windows wheels of what .venv holds, which runs under Wine.
# Run it from the checkout on x86-64 Debian 12, once .venv exists:  scripts/windows_python.sh DIR
# DIR/python imports minidist from $CHECKOUT, or else from this checkout. It reads the models that Linux has
# downloaded, and downloads none. Wine's Python does not start if its output goes straight to a file, so use a pipe.
set -euo pipefail
for tool in wine x86_64-w64-mingw32-ld micromamba; do
    command -v $tool > /dev/null && continue
    echo "$tool is missing. Install micromamba, and run: apt install wine wine64 binutils-mingw-w64-x86-64" >&2
    exit 1
done
mkdir -p "$1"
DIR=$(cd "$1" && pwd)
PIP=("$PWD/.venv/bin/python" -m pip --disable-pip-version-check)

[ -f "$DIR/env/python.exe" ] ||
    micromamba create -y -q -p "$DIR/env" --platform win-64 -c conda-forge python=3.12 vc14_runtime vcomp14 ucrt
# pip would work out dependencies as if for Linux, so it is given the whole list.
{
    "${PIP[@]}" list --format=freeze --exclude-editable | sed 's/+.*//' | grep -Eiv '^(nvidia|cuda|triton|pip=|mypy=|ruff=)'
    echo colorama
} > "$DIR/requirements.txt"
"${PIP[@]}" install -q --upgrade --no-deps --no-compile --only-binary=:all: --platform win_amd64 --python-version 3.12 \
    --target "$DIR/env/Lib/site-packages" -r "$DIR/requirements.txt"

# Wine 8 lacks CopyFile2 and what _wmi calls, which Python can do without, and the library that gives Rust random bytes.
echo 'import _winapi; del _winapi.CopyFile2' > "$DIR/env/Lib/site-packages/sitecustomize.py"
rm -f "$DIR/env/DLLs/_wmi.pyd"
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' > "$DIR/forward.def"
x86_64-w64-mingw32-ld -shared -e 0 "$DIR/forward.def" -o "$DIR/env/bcryptprimitives.dll"
WINEPREFIX="$DIR/prefix" WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10

# Wine's own C runtime lacks functions that NumPy calls, so Microsoft's takes its place.
cat > "$DIR/python" <<END
#!/bin/sh
export WINEPREFIX="$DIR/prefix" WINEDEBUG=-all WINEPATH="Z:$DIR/env;Z:$DIR/env/Library/bin" KMP_AFFINITY=disabled
export WINEDLLOVERRIDES="ucrtbase,vcruntime140,vcruntime140_1,msvcp140,vcomp140=n,b;mscoree,mshtml="
export PYTHONPATH="Z:\${CHECKOUT:-$PWD}" PYTHONPYCACHEPREFIX="Z:$DIR/pyc"
export HF_HOME="Z:\${HF_HOME:-\$HOME/.cache/huggingface}" HF_HUB_OFFLINE=1
unset PYTHONDONTWRITEBYTECODE # The wheels were installed without bytecode, and compiling torch is slow.
exec wine "$DIR/env/python.exe" "\$@"
END
chmod +x "$DIR/python"
"$DIR/python" -c "import platform, torch; print(platform.platform(), torch.__version__)" 2>&1 | cat
