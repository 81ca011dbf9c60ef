import re

import pytest
from helpers import ROOT

from ppcomo import onednn
from ppcomo.config import schema
from ppcomo.utils.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/config.md").read_text(encoding="utf-8")


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def test_the_reference_has_every_section_component_and_key():
    from ppcomo.blueprints.options import ACTIVATIONS, COMBINATIONS
    from ppcomo.data import settings
    from ppcomo.data.transform import BATCH_TRANSFORMS
    from ppcomo.metric import TopkAcc
    from ppcomo.optimizer.learning_rate import SCHEDULES

    registries = [
        schema.TRANSFORMS,
        schema.OPTIMIZERS,
        schema.loss.LOSSES,
        ACTIVATIONS,
        COMBINATIONS,
    ]
    components = {
        name: kind
        for registry in [*registries, SCHEDULES, BATCH_TRANSFORMS]
        for name, kind in registry.entries.items()
        if kind.__module__.startswith("ppcomo.")
    } | {"TopkAcc": TopkAcc}
    sections = [
        it
        for module in (schema, settings)
        for it in vars(module).values()
        if isinstance(it, type) and issubclass(it, Settings)
    ]
    keys = {key for kind in [*sections, *components.values()] for key in kind.model_fields}
    assert not (keys | components.keys()) - words_in_code(REFERENCE)


def test_the_reference_gives_the_real_defaults():
    from ppcomo.config.yaml_text import parse_yaml

    table = REFERENCE.partition("## Global")[2].partition("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", table, re.MULTILINE))
    defaults = schema.Global().model_dump(mode="json")
    assert len(documented) > 10
    assert {key: parse_yaml(text, key) for key, text in documented.items()} == {
        key: defaults[key] for key in documented
    }


def examples(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"))


def test_the_examples_of_the_kernels_learn(capsys, caplog):
    if reason := onednn.unavailable_reason():
        pytest.skip(reason)
    for code in examples("cpu-kernels.md"):
        exec(code, {})
        first, *_, last = map(float, capsys.readouterr().out.split())
        assert last < first
    assert not caplog.messages


def test_the_example_of_the_graph_prints_it(capsys):
    exec(*examples("architecture.md"), {})
    assert "= relu(" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]
