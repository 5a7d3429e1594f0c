#!/bin/sh
# Installs the checkout into .venv:  scripts/install.sh [EXTRAS]
# A .venv that is missing, or whose Python cannot run minidist, is made anew with $PYTHON, or else the first that can.
set -eu
check=minidist/platform/requirements.py

find_python() {
    for name in python3 python3.14 python3.13 python3.12 python3.11 python; do
        "$name" $check > /dev/null 2>&1 && echo "$name" && return
    done
    echo python3 # It will say what is wrong.
}

if ! .venv/bin/python $check 2> /dev/null; then
    python=${PYTHON:-$(find_python)}
    if ! command -v "$python" > /dev/null; then
        echo "minidist needs Python 3.11 or later, and there is no $python, so install one from python.org or with your package manager."
        exit 1
    fi
    "$python" $check
    # Whatever goes wrong from here on, the next try starts afresh, and so may use another Python.
    trap 'rm -rf .venv' EXIT
    trap 'exit 1' HUP INT TERM
    rm -rf .venv
    "$python" -m venv .venv
fi
[ -x .venv/bin/pip ] || .venv/bin/python -m ensurepip > /dev/null
.venv/bin/python -m pip install -q -c constraints.txt -e ".${1:-}"
trap - EXIT
