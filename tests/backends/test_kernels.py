"""Compiles the programs in native/ for each instruction set, and runs them here or under an emulator.

With SANITIZER_SEEDS set to a number, the sanitizers watch that many seeds, and every instruction set that runs here.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from unmask import _core

NATIVE = Path(__file__).parents[1] / "native"
CSRC = NATIVE.parent.parent / "csrc"
TABLES = {
    "portable": "kPortableKernels",
    "avx2": "kAvx2Kernels",
    "avx512_bw": "kAvx512BwKernels",
    "avx512_vnni": "kAvx512VnniKernels",
    "neon": "kNeonKernels",
}
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ARM = ["-march=armv8.2-a+dotprod"]
EMULATED = ["-O0", f"-I{NATIVE / 'emulated'}"]  # optimising the emulation takes minutes
EMULATED_SOURCES = ["avx512_bw", "avx512_vnni"]
MEMORY = "address,undefined,float-cast-overflow"
SEEDS = os.environ.get("SANITIZER_SEEDS")
NATIVE_SETS = [
    ("portable", "portable", []),
    ("avx2", "avx2", AVX2),
    ("avx512-bw", "avx512_bw", AVX512),
    ("avx512-vnni", "avx512_vnni", [*AVX512, "-mavx512vnni"]),
    ("neon-dot", "neon", ARM),
]


def build(folder, compiler, source, flags, program="twins", sanitizers=None):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    common = [compiler, "-std=c++20", "-ffp-contract=off", "-Wno-psabi", "-pthread", f"-I{CSRC}"]
    common += [f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"] if sanitizers else []
    subprocess.run(
        [*common, "-O1", *flags, "-c", CSRC / f"kernels/{source}.cpp", "-o", folder / "kernels.o"], check=True
    )
    # All else is one unit, which compiles faster. The dispatcher names every table, but only this one is wanted.
    parts = [
        CSRC / "kernels/dispatch.cpp",
        *(CSRC.glob("*.cpp") if program == "passes" else ()),
        NATIVE / f"{program}.cpp",
    ]
    others = "".join(f"const Kernels unmask::{table}{{}};" for name, table in TABLES.items() if name != source)
    (folder / "main.cpp").write_text("".join(f'#include "{part.as_posix()}"\n' for part in parts) + others)
    static = ["-static"] if compiler.startswith("aarch64") else []
    sources = [folder / "main.cpp", folder / "kernels.o"]
    subprocess.run([*common, *static, f"-DKERNELS={TABLES[source]}", *sources, "-o", folder / program], check=True)
    return folder / program


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if "ThreadSanitizer: unexpected memory mapping" in done.stderr:
        pytest.skip("this kernel randomises addresses more widely than this compiler's thread sanitizer allows")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(("name", "source", "flags"), NATIVE_SETS, ids=list(TABLES))
def test_kernels_match_their_twins_on_this_cpu(tmp_path, name, source, flags):
    if name not in _core.kernels():
        pytest.skip(f"this CPU cannot run {name}")
    assert run(build(tmp_path, "c++", source, flags)).endswith("checks hold; supported\n")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
@pytest.mark.parametrize("source", EMULATED_SOURCES)
def test_avx512_kernels_match_their_twins_with_emulated_intrinsics(tmp_path, source):
    assert "checks hold" in run(build(tmp_path, "c++", source, EMULATED))


@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
def test_arm_kernels_match_their_twins_under_qemu(tmp_path):
    program = build(tmp_path, "aarch64-linux-gnu-g++", "neon", ARM)
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", program).endswith("checks hold; supported\n")


def sanitized_runs():
    yield from (("portable", [], "passes", sanitizers) for sanitizers in (MEMORY, "thread"))
    if SEEDS:
        sets = [(source, flags) for name, source, flags in NATIVE_SETS if name in _core.kernels()]
        sets += [(source, EMULATED) for source in EMULATED_SOURCES if platform.machine() == "x86_64"]
        yield from ((source, flags, "twins", MEMORY) for source, flags in sets)
        yield from ((source, flags, "passes", MEMORY) for source, flags in sets if source != "portable")


@pytest.mark.skipif(platform.system() == "Windows", reason="needs the sanitizers")
@pytest.mark.parametrize(("source", "flags", "program", "sanitizers"), list(sanitized_runs()))
def test_the_sanitizers_find_nothing(tmp_path, source, flags, program, sanitizers):
    built = build(tmp_path, "c++", source, [*flags, "-O0"], program, sanitizers)
    assert " hold" in run(built, SEEDS or "6")
