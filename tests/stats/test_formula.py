import pytest

from tallgrass.errors import InputError
from tallgrass.stats.formula import parse_formula


@pytest.mark.parametrize(
    "text, parsed",
    [
        ("y ~ b + a + b", ("y", ["b", "a"], True)),
        ("y~a-1", ("y", ["a"], False)),
        ("y ~ -1 + a", ("y", ["a"], False)),
        ("y ~ a + 0", ("y", ["a"], False)),
        ("y ~ (a + b) - a", ("y", ["b"], True)),
        ("`net pay` ~ `a:b` + `log(x)` + größe + x.1", ("net pay", ["a:b", "log(x)", "größe", "x.1"], True)),
    ],
)
def test_plain_columns_are_read_in_order(text, parsed):
    assert parse_formula(text) == parsed


@pytest.mark.parametrize(
    "text",
    [
        "y ~ I(x - x.mean())",
        "y ~ C(a)",
        "log(y) ~ a",
        "y ~ {a + 1}",
        "y ~ a:b",
        "y ~ a | b",
        "y ~ .",
        "y ~ (a+b)**99",
    ],
)
def test_anything_but_plain_columns_is_refused(text):
    with pytest.raises(InputError, match="only plain columns"):
        parse_formula(text)


@pytest.mark.parametrize(
    "text", ["", "~ a", "y + z ~ a", "y ~ a b", "y ~ (a", "y ~ f(1 2)", "y ~ a ~ b", "y ~ 3"]
)
def test_a_malformed_formula_gets_an_example(text):
    with pytest.raises(InputError, match=r"y ~ a \+ b"):
        parse_formula(text)


def test_a_formula_runs_no_code(tmp_path):
    with pytest.raises(InputError, match="only plain columns"):
        parse_formula(f"y ~ open('{tmp_path / 'made'}', 'w')")
    assert not list(tmp_path.iterdir())
