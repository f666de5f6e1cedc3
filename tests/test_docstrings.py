"""Every public name documents its arguments and has an example that runs, and the reference says the same."""

import doctest

import api_reference
import pytest

PUBLIC = api_reference.public()
METHODS = {f"{name}.{key}": method for name, thing in PUBLIC.items() for key, method in api_reference.methods(thing)}


@pytest.mark.parametrize("name", PUBLIC | METHODS)
def test_every_argument_is_described_once(name):
    thing = (PUBLIC | METHODS)[name]
    described = [argument for names, _ in api_reference.described_arguments(thing) for argument in names]
    assert sorted(described) == sorted(api_reference.arguments(thing))


@pytest.mark.default_products
@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name):
    example = doctest.DocTestParser().get_doctest(api_reference.sections(PUBLIC[name])["Examples"], {}, name, None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert result.attempted and not result.failed


def test_the_reference_is_made_from_todays_docstrings():
    assert api_reference.PAGE.read_text() == api_reference.page(), "Run python tools/api_reference.py."
