from pathlib import Path

import pytest

from lab.processes import ROOT
from vbtrain import yamlfile
from vbtrain.config.load import load_config
from vbtrain.errors import InputError
from vbtrain.fields import read_section
from vbtrain.strategies.diloco.options import DilocoOptions

BASE = "model: mlp\ndata: digits\nbatch: {trace: t.csv}\n"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, *overrides):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml", overrides)[0]

    return write_and_load


def test_values_as_people_write_them(load):
    config = load(
        BASE + "seed: 010\nprecision: half\nstop: 2.5 epochs\nlr:\noptimizer: {lr: 1e-3, eps: 1E-8, state_dtype: 32}"
    )
    assert (config.seed, config.precision, str(config.stop)) == (10, "fp16", "2.5 epochs")
    assert (config.optimizer.lr, config.optimizer.eps, config.optimizer.state_dtype) == (0.001, 1e-8, "fp32")


def test_paths_follow_the_config_and_overrides_the_working_folder(load, tmp_path):
    config = load(BASE + "loss: a/b.py:f\noutput: out", "model.weights=w.safetensors")
    assert (config.batch.trace, config.loss) == (str(tmp_path / "t.csv"), f"{tmp_path}/a/b.py:f")
    assert (config.output, config.model.weights) == ("out", str(Path.cwd() / "w.safetensors"))


def test_an_override_replaces_the_choice_that_it_excludes(load):
    config = load(
        BASE + "sync: {backend: gossip, algorithm: power}", "batch.size=7", "sync.backend=all-reduce", "stop=5 epochs"
    )
    assert (config.batch.size, config.batch.trace, config.sync.backend) == (7, None, "all-reduce")


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_a_written_config_reads_back_the_same(load, path):
    config = load_config(path, ["model.args.label='1e3'"])[0]
    assert load(yamlfile.dump(config.to_plain())) == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 5: 'seed' is already set on line 4"),
        ("lr:\n  rul: root", "line 5: lr.rul: unknown key. Did you mean 'rule'"),
        ("lr: {rule: sqroot}", "line 4: lr.rule: .*Did you mean 'root'"),
        ("lr: 0.1", "optimizer.lr"),
        ("micro: 8", "batch.micro"),
        ("workers: 0", "line 4: workers: .*greater than or equal to 1"),
        ("workers: true", "workers: Expected a number"),
        ("threads: many", "threads: expected 'auto' or"),
        ("stop: 3 epocs", "Did you mean 'epochs'"),
        ("sync: {backend: gosip}", "Did you mean 'gossip'"),
        ("sync:\n  topology: ring", "line 5: sync.topology: .*backend: gossip"),
        ("sync: {backend: gossip, compressor: {nme: sign}}", "sync.compressor.nme: .*'name'"),
        ("lr:\n\trule: root", "line 5: .*tabs"),
        ("seed: !!python/object/apply:os.getpid []", "line 4: not valid YAML"),
        ("x: " + "[" * 40 + "]" * 40, "nested over"),
        ("x: &a [*a]", "aliases"),
        ("a0: &a0 [1,1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12)), "aliases"),
        ("#" * (1 << 20), "at most 1 MB"),
    ],
    ids=lambda value: value[:24],
)
def test_errors_name_the_file_the_place_and_the_fix(load, text, message):
    with pytest.raises(InputError, match=f"c.yaml.*{message}"):
        load(BASE + text)


@pytest.mark.parametrize(
    ("override", "message"),
    [("workers", "KEY=VALUE"), ("lr.rul=x", "override 'lr.rul=x'"), ("batch.trace=null", "exactly one")],
)
def test_bad_overrides(load, override, message):
    with pytest.raises(InputError, match=message):
        load(BASE, override)


@pytest.mark.parametrize(
    ("text", "place"), [("", "^the override"), ("sync: {diloco: {every: 5}}", "c.yaml, line 4, with the override")]
)
def test_keys_that_clash_name_the_override_among_them(load, text, place):
    with pytest.raises(InputError, match=f"{place} 'sync.diloco.delay=40': sync.diloco: .*must be below"):
        load(BASE + text, "sync.diloco.delay=40")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"after": "soon"}, "diloco.after: 'soon' is not a duration."),
        ({"every": 0}, "diloco.every: expected greater than or equal to 1, not 0."),
        ({"evry": 3}, "diloco.evry: unknown key. Did you mean 'every'?"),
        ({"every": 2, "fragments": 3}, "diloco: `fragments` may be at most `every` (2)"),
    ],
)
def test_a_section_given_to_the_library_names_the_bad_key(given, message):
    with pytest.raises(InputError) as error:
        read_section(DilocoOptions, "diloco", given)
    assert str(error.value).startswith(message)


def test_an_override_addresses_an_item_of_a_list_or_adds_one(tmp_path):
    path = tmp_path / "lists.yaml"
    path.write_text(
        "model: mlp\nbatch: 4\ncallbacks: [ema]\n"
        "data: {name: documents, skip: [[4k, 1e6]], args: {sources: [{path: a.txt}, {path: b.txt}]}}\n"
    )
    changes = ["data.args.sources.1.weight=0.2", "data.args.sources.2.path=/c.txt", "data.skip.1=[7, 9]"]
    config, _ = load_config(path, [*changes, "callbacks.0.args.decay=0.5"])
    assert config.data.args["sources"][1:] == [{"path": str(tmp_path / "b.txt"), "weight": 0.2}, {"path": "/c.txt"}]
    assert config.data.skip == [[4000, 1_000_000], [7, 9]] and config.callbacks[0].args == {"decay": 0.5}
    for index in ("3", "-1", "b"):
        with pytest.raises(InputError, match="`sources` is a list of 2 item"):
            load_config(path, [f"data.args.sources.{index}.weight=1"])
    with pytest.raises(InputError, match=r"the override 'callbacks\.0\.name=emma': callbacks\.0\.name: 'emma'"):
        load_config(path, ["callbacks.0.name=emma"])
