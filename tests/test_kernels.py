"""Compiles native/twins.cpp for each instruction set, and runs it here or under an emulator."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from unmask import _core

NATIVE = Path(__file__).parent / "native"
CSRC = NATIVE.parent.parent / "csrc"
TABLES = {"portable": "kPortableKernels", "avx2": "kAvx2Kernels", "avx512": "kAvx512Kernels", "neon": "kNeonKernels"}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]
ARM = ["-march=armv8.2-a+dotprod"]


def build(folder, compiler, source, flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    common = [compiler, "-std=c++20", "-ffp-contract=off", "-Wno-psabi", f"-I{CSRC}"]
    subprocess.run(
        [*common, "-O2", *flags, "-c", CSRC / f"kernels/{source}.cpp", "-o", folder / "kernels.o"], check=True
    )
    # The dispatcher names every table, and only its choice of this one is wanted.
    others = "".join(f"const Kernels {table}{{}};" for name, table in TABLES.items() if name != source)
    (folder / "others.cpp").write_text(f'#include "kernels/dispatch.cpp"\nnamespace unmask {{ {others} }}')
    sources = [NATIVE / "twins.cpp", folder / "others.cpp", folder / "kernels.o"]
    static = ["-static"] if compiler.startswith("aarch64") else []
    subprocess.run([*common, *static, f"-DKERNELS={TABLES[source]}", *sources, "-o", folder / "twins"], check=True)
    return folder / "twins"


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "source", "flags"),
    [
        ("portable", "portable", []),
        ("avx2", "avx2", AVX2),
        ("avx512-vnni", "avx512", AVX512),
        ("neon-dot", "neon", ARM),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kernels_match_their_twins_on_this_cpu(tmp_path, name, source, flags):
    if name not in _core.kernels():
        pytest.skip(f"this CPU cannot run {name}")
    assert run(build(tmp_path, "c++", source, flags)).endswith("checks hold; supported\n")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_avx512_kernels_match_their_twins_with_emulated_intrinsics(tmp_path):
    assert "checks hold" in run(build(tmp_path, "c++", "avx512", ["-O1", f"-I{NATIVE / 'emulated'}"]))


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
def test_arm_kernels_match_their_twins_under_qemu(tmp_path):
    program = build(tmp_path, "aarch64-linux-gnu-g++", "neon", ARM)
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", program).endswith("checks hold; supported\n")
