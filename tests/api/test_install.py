"""`cmake --install`, and programs that are built against it outside the checkout."""

import shutil
import subprocess

import pytest

from harness import CHECKOUT, PROGRAM

pytestmark = pytest.mark.long

# Every public header, and the three lower layers on their own.
PARTS = """
int main() {
  sluice::World world;
  const auto device = world.open_device(sluice::DeviceKind::kCpu);
  const auto group = world.connect(*device);
  double one = 1;
  group->all_reduce({&one, 1, sluice::DType::kFp64}, sluice::Reduction::kSum).wait();

  sluice::ShardedGradScaler scaler({}, *device, *group);
  scaler.update(/*overflow=*/true);
  const sluice::Arena arena(*device, sluice::Tier::kHost, 1 << 20, 1);
  const sluice::SwapStore disk({"."}, 1 << 20, {});
  std::cout << one << ' ' << scaler.scale() << ' ' << arena.extent().elements() << std::endl;
}
"""


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=900, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_programs_build_and_run_against_an_installed_sluice(sluice):
    staged, prefix, source = (sluice.folder / name for name in ("staged", "prefix", "denoiser"))
    call("cmake", "--install", PROGRAM.parents[1], "--prefix", staged)
    staged.rename(prefix)
    assert call(prefix / "bin/sluice", "--version").startswith("sluice ")

    shutil.copytree(CHECKOUT / "examples/denoiser", source)
    headers = sorted(path.relative_to(prefix / "include") for path in prefix.rglob("*.h"))
    includes = "".join(f"#include <{name}>\n" for name in [*headers, "iostream"])
    (source / "parts.cc").write_text(includes + PARTS)
    with (source / "CMakeLists.txt").open("a") as project:
        project.write("add_executable(parts parts.cc)\n")
        project.write("target_link_libraries(parts PRIVATE Sluice::sluice)\n")
    build = source / "build"
    call("cmake", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    call("cmake", "--build", build)

    def launch(program, ranks):
        command = [CHECKOUT / "scripts/mpirun.sh", "-n", ranks, build / program]
        return call(*command, cwd=sluice.folder, env=sluice.environment()).splitlines()

    assert launch("parts", 2) == ["2 32768 1048576"] * 2
    *steps, verdict = launch("denoiser", 3)
    assert verdict == "The losses agree."
    sharded, plain = ([float(line.split()[at].rstrip(",")) for line in steps] for at in (3, 5))
    assert sharded == pytest.approx(plain, abs=1e-4)
    assert sharded[-1] < sharded[0] / 2
