import os
import shutil
import tarfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI has all the data and programs, so there only a missing GPU excuses a test."""
    report = yield
    if report.skipped and os.environ.get("UNSTUCK_NO_SKIPS") and "GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)


@pytest.fixture(scope="session")
def shared(pytestconfig):
    folder = os.environ.get("UNSTUCK_TEST_DATA")
    if not folder:
        pytest.skip("UNSTUCK_TEST_DATA does not name the folder of reference data")
    return (pytestconfig.rootpath / folder).resolve()


@pytest.fixture(scope="session")
def games(shared, tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("alfworld")
    with tarfile.open(shared / "data/alfworld/json_2.1.1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def labels(shared):
    return shared / "data/agentboard/alfworld/test.jsonl"


@pytest.fixture(scope="session")
def starter():
    import unstuck

    return unstuck.load_model("starter-diffusion", device="cpu")


@pytest.fixture(scope="session")
def causal_starter():
    import unstuck

    return unstuck.load_model("starter-causal", device="cpu")


@pytest.fixture(scope="session")
def from_hub():
    """Loads a real model, or skips where the hub cannot be reached."""
    import unstuck
    from unstuck.models.locate import locate

    def load(name):
        try:
            folder = locate(name)
        except unstuck.InputError as error:
            pytest.skip(str(error))
        return unstuck.load_model(folder, dtype="float32", device="cpu")

    return load


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNSTUCK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def options(request):
    """The least that an environment needs: no split and no labels. It skips where that is not there."""
    folders = {"jericho": "jericho/jericho-game-suite", "webshop": "webshop", "math": "math/gsm8k"}

    def of(name):
        if name == "scienceworld" and not shutil.which("java"):
            pytest.skip("there is no Java")
        if name == "alfworld":
            return {"data": request.getfixturevalue("games")}
        return {"data": request.getfixturevalue("shared") / "data" / folders[name]} if name in folders else {}

    return of
