import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, TINY
from hypothesis import example, given
from hypothesis import strategies as st

from ppcomo import UserError
from ppcomo.config import Config, load_config
from ppcomo.config.layers import parse_override, shipped_folder
from ppcomo.config.yaml_text import parse_yaml
from ppcomo.utils.settings import validate

CLEAN = TINY.read_text()


def write(text, name="mine.yaml"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def test_the_papers_recipe():
    config = load_config("ResNet34_COMO")
    assert (config.Arch.name, config.Global.epochs) == ("ResNet34_COMO", 200)
    assert config.DataLoader.Train.sampler.batch_size == 128
    rates = [config.Optimizer.lr.rate(step, 10, 200) for step in (0, 5, 10, 799, 800, 1599, 1600)]
    assert rates == pytest.approx([0, 0.05, 0.1, 0.1, 0.01, 0.01, 0.001])


@pytest.mark.parametrize("name", ["ResNet34_COMO", "digits", "cifar100_small", "image_folder"])
def test_a_resolved_config_reads_back_the_same(name):
    config = load_config(name)
    assert load_config(write(yaml.safe_dump(config.to_tree()))).to_tree() == config.to_tree()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("Optimizer.lr.learning_rat=1", "learning_rat is not a setting of Cosine. Did you mean le"),
        ("Global.epoch=3", "Global.epoch is not a setting of Global. Did you mean epochs?"),
        ("Globl.epochs=3", "Did you mean Global?"),
        ("Optimizer.lr.milestones=[1]", "milestones is not a setting of Cosine"),
        ("Optimizer.name=Momentun", "Did you mean Momentum?"),
        ("Arch.name=Resnet18COMO", "Did you mean ResNet18_COMO?"),
        ("Arch.image_size=32", "Global.image_shape"),
        ("Global.epochs=0", "Global.epochs should be greater than 0"),
        ("Global.epochs=true", "Global.epochs should be a number"),
        ("Global.epochs=2.5", "Global.epochs should be a valid integer"),
        ("Global.epochs", "Key.path=value"),
        ("Global.epochs.x=1", "is a single value"),
        ("Global.image_shape.7=1", "is a list of 3"),
        ("Global=3", "should hold `key: value` settings"),
        ("Optimizer.momentum=__import__('os').getpid()", "should be a valid number"),
        ("Optimizer.momentum=!!python/name:os.getpid", "not valid YAML"),
        ("DataLoader.Eval.sampler.drop_last=true", "evaluation counts every image"),
        ("DataLoader.Train.dataset.transform_ops=[RandFlipImag]", "Did you mean RandFlipImage?"),
    ],
)
def test_mistakes_are_refused_before_any_work(cli, override, message):
    cli("train", "-c", TINY, "-o", override).refused(message)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("false", False), ("True", True), ("None", None), ("1e-3", 0.001), ("[1,5]", [1, 5])],
        *[("010", 10), ("no", "no"), ("1:30", "1:30"), ("2024-01-01", "2024-01-01")],
    ],
)
def test_an_override_has_the_value_meant(text, value):
    found = parse_override(f"A.b={text}")[1]
    assert (found, type(found)) == (value, type(value))


@given(
    st.recursive(
        st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.none(),
        st.lists,
        max_leaves=8,
    )
)
def test_an_override_reads_python_and_json_literals(value):
    assert parse_override(f"A.b={value!r}")[1] == value
    assert parse_override(f"A.b={json.dumps(value)}")[1] == value


@pytest.mark.parametrize("folder", ["0.10", "007", "runs/#1: [x]", "输出 一", "true"])
def test_a_path_is_taken_as_typed(folder):
    assert load_config(TINY, [f"Global.output_dir={folder}"]).output_dir == Path(folder).absolute()


def test_overrides_index_into_lists_and_leave_aliases_alone():
    key = "DataLoader.Train.dataset.transform_ops.3.NormalizeImage.mean"
    config = load_config("ResNet18", [f"{key}=[0,0,0]"])
    assert config.DataLoader.Train.dataset.transform_ops[3].mean == (0, 0, 0)
    assert config.DataLoader.Eval.dataset.transform_ops[-1].mean == (0.5071, 0.4865, 0.4409)
    with pytest.raises(UserError, match="is RandCropImageV2, not NormalizeImage"):
        load_config("ResNet18", [f"{key.replace('3', '1')}=[0,0,0]"])


def test_a_new_name_keeps_the_settings_that_still_apply():
    config = load_config("ResNet18", ["Optimizer.lr.name=Cosine", "Optimizer.name=AdamW"])
    assert (config.Optimizer.name, config.Optimizer.lr.learning_rate) == ("AdamW", 0.1)
    with pytest.raises(UserError, match="momentum is not a setting of AdamW"):
        load_config("ResNet18", ["Optimizer.momentum=0.5", "Optimizer.name=AdamW"])


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + f"# 配置\n{CLEAN}".replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "   \n\n"),
        CLEAN.replace("\n  ", "\n      "),
        CLEAN.replace("epochs: 3", "'epochs': \"3\""),
        f"---\n{CLEAN}...\n",
    ],
)
def test_a_file_means_the_same_however_it_was_saved(saved):
    assert load_config(write(saved)) == load_config(TINY)


def test_chinese_comments_under_an_ascii_locale(folders):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "ppcomo", "check", "-c", write(f"# 配置\n{CLEAN}")]
    assert subprocess.run(command, env=environment | {"PYTHONPATH": str(ROOT)}).returncode == 0


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{f'*a{n - 1}, ' * 9}]}}\n" for n in range(1, 9)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_base_: mine.yaml", "cycle"),
        ("_base_: gone.yaml", "gone.yaml is not a config file"),
        ("_base_: [" + "digits, " * 40 + "]", "more than 32 files"),
        (BOMB, "more than 100,000 values"),
        (MERGE_BOMB, "more than 100,000 values"),
        ("a: &a [*a]", "nested more than 32"),
        ("a: " + "[" * 5000, "nested more than 32"),
        ("#" * 300_000, "too large"),
        ("", "should hold sections"),
        (CLEAN + "Arch: {name: VGG11}", "Arch is set a second time"),
        ("Global:\n\tepochs: 1", "line 2"),
        ("# 配置\n".encode("gbk"), "save it as UTF-8"),
    ],
    ids=range(12),
)
def test_bad_files_are_refused(cli, text, message):
    cli("train", "-c", write(text)).refused(message)


def test_a_mistyped_config_name_gets_a_suggestion(cli):
    cli("train", "-c", "configs/ResNet34_COM.yaml").refused("Did you mean ResNet34_COMO?")
    assert (shipped_folder() / "ResNet34_COMO.yaml").is_file()


@given(st.text("ab1.-+e:,[]{}&*!<>|'\"# \n\t?%=~", max_size=24))
@example("!!int x")
@example("!!float ''")
@example("? [a]\n: b")
def test_any_text_parses_or_is_refused(text):
    with suppress(UserError):
        parse_yaml(text, "fuzz")


def dotted_keys(tree, prefix=""):
    items = enumerate(tree) if isinstance(tree, list) else tree.items()
    for key, value in items:
        yield f"{prefix}{key}"
        if isinstance(value, list | dict):
            yield from dotted_keys(value, f"{prefix}{key}.")


@given(
    st.sampled_from(list(dotted_keys(load_config("digits").to_tree()))),
    st.sampled_from(["", "-1", "0", "1e999", "x", "[]", "[[1]]", "{}", "{1: 2}", "{name: [1]}"]),
)
def test_any_override_is_valid_or_refused(key, text):
    with suppress(UserError):
        config = load_config("digits", [f"{key}={text}"])
        assert validate(Config, config.to_tree()).to_tree() == config.to_tree()


def test_a_newcomers_first_tries(cli, tiny_run):
    cli().refused("export_model", "Train a network")
    cli("train", "-c", "table3").refused("ppcomo reproduce table3")
    assert load_config(tiny_run) == load_config(tiny_run / "config.yaml")
