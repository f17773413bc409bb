import subprocess
import sys
from pathlib import Path


def test_the_planners_tests_pass_without_keras_or_a_backend():
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("planner", "slices")]
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "tests.zoo.plan.without_keras", *tests]
    result = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
