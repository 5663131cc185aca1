import ast
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src/unstuck"
LAYERS = [
    "cli",
    "analysis",
    "training",
    "evaluation",
    "runs",
    "agent",
    "models",
    "envs",
    "settings",
    "seeds",
    "garbage",
    "errors",
]


def test_imports_point_down():
    upward = []
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if own in LAYERS else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("unstuck."):
                upward += [(path.name, node.module)] * (LAYERS.index(node.module.split(".")[1]) < LAYERS.index(own))
    assert upward == []


def test_no_environment_loads_torch():
    names = [
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts) for path in SOURCE.glob("envs/**/[!_]*.py")
    ]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(names)}; assert 'torch' not in sys.modules"], check=True
    )
