"""Reports each case of the cases_*.py modules as a test."""

from math import prod

import pytest
from launching import Job
from registry import SLOW, TOPOLOGIES, all_cases


def marks(topology, name):
    # A topology's cases share one launch, so pytest-xdist must give them all to one worker.
    found = [pytest.mark.xdist_group(topology)]
    if (topology, name) in SLOW:
        found.append(pytest.mark.slow)
    function, _ = all_cases()[topology][name]
    if function.on == "kernels":
        found.append(pytest.mark.kernels)
    if function.measured and prod(TOPOLOGIES[topology].values()) == 2:  # More ranks reach nothing more.
        found.append(pytest.mark.measured)
    return found


CASES = [
    pytest.param(topology, name, marks=marks(topology, name))
    for topology, cases in all_cases().items()
    for name in cases
    if name[0] != "_"
]


@pytest.fixture(scope="session")
def job(request, tmp_path_factory):
    directory, jobs = tmp_path_factory.mktemp("jobs"), {}
    selected = [item.callspec.params for item in request.session.items if item.originalname == "test_on_every_rank"]

    def run(topology):
        if topology not in jobs:
            only = [params["name"] for params in selected if params["topology"] == topology]
            jobs[topology] = Job(topology, prod(TOPOLOGIES[topology].values()), directory, only)
        return jobs[topology]

    return run


@pytest.mark.parametrize(("topology", "name"), CASES)
def test_on_every_rank(job, topology, name):
    job(topology).check(name)
