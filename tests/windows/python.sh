#!/usr/bin/env bash
# Runs Windows' Python, with Paddle's Windows wheel, under Wine. The first call sets all of it up in .venv-windows.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
home=$root/.venv-windows
python=$home/python

for tool in wine x86_64-w64-mingw32-gcc micromamba; do
  if ! command -v $tool >/dev/null; then
    echo "error: $tool is missing. Install micromamba, and: apt install wine wine64 gcc-mingw-w64-x86-64-win32" >&2
    exit 1
  fi
done

export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH="Z:$python;Z:$python/Library/bin"
export WINEDLLOVERRIDES="ucrtbase=n,b;mscoree,mshtml=;winedbg.exe=d"  # Microsoft's C library; no dialogs
export PYTHONPATH=Z:$root

if [[ ! $home/ready -nt $root/setup.cfg ]]; then
  rm -rf "$home"
  micromamba create --yes --quiet --prefix "$python" --platform win-64 --override-channels --channel conda-forge python=3.11
  # pip judges `sys_platform` by this machine, and so would leave out colorama.
  "$root/.venv/bin/python" -m pip install --quiet --no-compile --upgrade --target "$python/Lib/site-packages" \
    --platform win_amd64 --python-version 3.11 --only-binary :all: \
    "$root[dev]" colorama
  rm -r "$root/build" "$python/Lib/site-packages/resumer"  # the checkout is what is tested
  x86_64-w64-mingw32-gcc -shared -o "$python/bcryptprimitives.dll" "$root/tests/windows/prng.c" -ladvapi32
  wine reg add 'HKCU\Software\Wine' /v Version /d win10 /f >/dev/null
  touch "$home/ready"
fi

# Under Wine, Python cannot start with a file as its output.
wine "$python/python.exe" "$@" </dev/null 2>&1 | cat
