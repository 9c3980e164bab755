"""Text and token classification and reranking, against transformers' pipelines."""

import subprocess
import sys

import pytest
import torch
import transformers

from serialization import InputError
from tests.models.architectures import TEXT
from tests.models.checkpoints import bert, save, tokenizer
from tests.tasks.checkpoints import LIMIT, LONG, TEXTS
from tests.tasks.judging import entity_gap, label_gap
from vkpte import InputNote, pipeline
from vkpte.sources import load_source
from vkpte.tasks.record import TASK, TaskRecord

pytestmark = pytest.mark.filterwarnings("error::vkpte.InputNote")


def classifier(folder):
    return transformers.pipeline("text-classification", str(folder), top_k=None, truncation=True)


def test_labels_come_best_first(made):
    folder, path = made("sentiment")
    theirs = classifier(folder)
    with pipeline(path) as ours:
        assert (ours.task, ours.takes) == ("text-classification", "text")
        assert label_gap(ours(TEXTS), theirs(TEXTS)) < 1e-5
        assert label_gap(ours(TEXTS, top_k=2), theirs(TEXTS, top_k=2)) < 1e-5
        expected = theirs(TEXTS, function_to_apply="sigmoid")
        assert label_gap(ours(TEXTS, activation="sigmoid"), expected) < 1e-5


def test_a_long_text_is_cut_only_if_that_is_asked_for(made, vkpte):
    folder, path = made("sentiment")
    (expected,) = classifier(folder)([LONG])
    refused = vkpte("run", path, "--text", LONG)
    assert refused.status == 1 and f"has 65 tokens, and {path} takes {LIMIT}" in refused.err
    result = vkpte("run", path, "--text", LONG, "--json", "--truncation")
    assert label_gap([result.json], [expected]) < 1e-5
    rows = [
        line.split()
        for line in vkpte("run", path, "--text", LONG, "--truncation").out.splitlines()[2:]
    ]
    assert [label for label, _ in rows] == [each["label"] for each in expected]


def test_one_query_ranks_its_passages(made, vkpte):
    folder, path = made("reranker")
    passages = ["it is me.", "no", "", LONG]
    expected = classifier(folder)([{"text": "who?", "text_pair": each} for each in passages])
    flags = [
        "--truncation",
        "--text",
        "who?",
        *(word for each in passages for word in ("--text-pair", each)),
    ]
    assert label_gap(vkpte("run", path, *flags, "--json").json, expected) < 1e-5
    shown = [float(line.split()[-1]) for line in vkpte("run", path, *flags).out.splitlines()[2:]]
    assert shown == pytest.approx(sorted((e[0]["score"] for e in expected), reverse=True), abs=1e-4)


def test_a_cross_encoder_has_its_prompt_activation_and_limit(made, vkpte, tmp_path):
    from sentence_transformers import CrossEncoder

    prompts = {"prompts": {"query": "q. ", "other": "o. "}, "default_prompt_name": "query"}
    theirs = CrossEncoder(
        made("reranker")[0], activation_fn=torch.nn.Identity(), max_length=30, **prompts
    )
    theirs.save(str(tmp_path / "hf"), create_model_card=False)
    assert vkpte("export", tmp_path / "hf", "-o", tmp_path / "m.pte", "--no-check").status == 0
    pairs = [("who?", passage) for passage in ("it is me.", "", LONG)]
    with pipeline(tmp_path / "m.pte") as ours:
        for name in None, "other":
            with pytest.warns(InputNote, match="item 3 .* cut to 30"):
                scores = [answer["labels"][0]["score"] for answer in ours(pairs, prompt_name=name)]
            assert scores == pytest.approx(theirs.predict(pairs, prompt_name=name), abs=1e-4)
        with pytest.raises(InputError, match="takes 30, the model's limit"):
            ours(pairs, truncation=False)


@pytest.mark.parametrize("way", ["none", "simple", "first", "max", "average"])
def test_entities(way, made):
    folder, path = made("entities")
    theirs = transformers.pipeline("token-classification", folder, aggregation_strategy=way)
    with pipeline(path) as ours, pytest.warns(InputNote, match=f"item 7 .* cut to {LIMIT}"):
        answers = ours([*TEXTS, LONG], aggregation=way)
    assert entity_gap(answers, theirs([*TEXTS, LONG])) < 1e-5


def test_the_command_gives_entities_as_labels_too(made, vkpte):
    folder, path = made("entities")
    expected = transformers.pipeline("token-classification", folder)(TEXTS[-1])
    labels = vkpte("run", path, "--text", TEXTS[-1], "--json").json["labels"]
    best = sorted(expected, key=lambda each: -each["score"])
    assert [(e["label"], e["start"]) for e in labels] == [(e["entity"], e["start"]) for e in best]
    rows = [line.split() for line in vkpte("run", path, "--text", TEXTS[-1]).out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [[each["word"], each["entity"]] for each in expected]


@pytest.mark.parametrize(
    ("options", "cut"),
    [
        (["--batch", 4, "--length", 24], 24),
        pytest.param(["--target", "stock", "--max-length", 30], 30, marks=pytest.mark.slow),
    ],
)
def test_sizes_that_the_user_chose(options, cut, made, vkpte, tmp_path):
    folder = made("reranker")[0]
    result = vkpte("export", folder, "-o", tmp_path / "m.pte", *options)
    assert f"its file takes {cut};" in result.err
    pairs = [{"text": "who?", "text_pair": text} for text in (*TEXTS, LONG)]
    with pipeline(tmp_path / "m.pte") as ours:
        with pytest.raises(InputError, match="this file's limit"):
            ours(pairs)
        assert (
            label_gap(ours(pairs, truncation=True), classifier(folder)(pairs, max_length=cut))
            < 1e-5
        )


def test_a_model_that_reads_its_padding_gets_none(vkpte, tmp_path):
    sizes = {"vocab_size": 99, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": LIMIT}
    config = transformers.GPT2Config(**sizes, initializer_range=0.3)
    folder = save(tmp_path / "hf", transformers.GPT2ForSequenceClassification(config), plain())
    assert vkpte("export", folder, "-o", tmp_path / "m.pte").status == 0
    with pipeline(tmp_path / "m.pte") as ours:
        assert label_gap(ours(TEXTS * 2), classifier(folder)(TEXTS * 2)) < 1e-5


def test_padding_that_reaches_only_a_few_tokens_is_found(tmp_path):
    config = transformers.ConvBertConfig(**TEXT, embedding_size=32, initializer_range=0.2)
    folder = save(tmp_path, transformers.ConvBertForSequenceClassification(config), tokenizer())
    assert (
        TaskRecord.from_bytes(load_source(folder, task=True).objects[TASK], "m.pte").text.pad_id
        is None
    )


def plain():
    untyped = tokenizer().backend_tokenizer
    return transformers.PreTrainedTokenizerFast(tokenizer_object=untyped)


@pytest.mark.parametrize(
    ("kind", "activation"), [("regression", "none"), ("multi_label_classification", "sigmoid")]
)
def test_the_kind_of_problem_chooses_the_activation(kind, activation, tmp_path):
    source = load_source(save(tmp_path, bert(problem_type=kind), tokenizer()), task=True)
    assert TaskRecord.from_bytes(source.objects[TASK], "m.pte").activation == activation


@pytest.mark.parametrize(
    ("item", "options", "cause"),
    [
        (b"no", {}, "the text is a bytes"),
        (["no", None], {}, "item 2 is a NoneType"),
        (("a", "b", "c"), {}, "give a string or a pair"),
        ("\udcff", {}, "not valid Unicode"),
        ("no", {"truncation": "left"}, "give True or False"),
        ("no", {"top_k": 0}, "top_k is 0"),
        ("no", {"activation": "relu"}, "choose from softmax"),
        ("no", {"aggregation": "first"}, "aggregation is for token-classification"),
        ("no", {"language": "de"}, "language is for speech-to-text"),
    ],
)
def test_a_bad_call_names_its_cause(item, options, cause, made):
    with pipeline(made("sentiment")[1]) as ours, pytest.raises(InputError, match=cause):
        ours(item, **options)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--image a.png", "give --text, not --image"),
        ("--text a --audio a.wav", "give --text, not --audio"),
        ("--text a --inputs a.npy", "--text and --inputs"),
        ("--text a --method other", "--text and --method"),
        ("--text-pair a", "0 of --text and 1 of --text-pair"),
        ("--text a --text b --text-pair c", "2 of --text and 1 of --text-pair"),
        ("--text a -o a.npy", "--output writes embeddings"),
        ("", "give --text, or arrays with --inputs"),
        ("--top-k 1", "--top-k needs --text"),
    ],
)
def test_a_bad_command_names_its_cause(flags, cause, made, vkpte, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = vkpte("run", made("sentiment")[1], *flags.split())
    assert (result.status, cause in result.err) == (1, True), result.err


def test_answering_imports_no_torch(made):
    code = """
import sys, vkpte
with vkpte.pipeline(sys.argv[1]) as classify:
    print(classify("no")["labels"][0]["label"])
assert not {"torch", "transformers", "PIL", "av"} & sys.modules.keys()
"""
    folder, path = made("sentiment")
    printed = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert printed.strip() == classifier(folder)(["no"])[0][0]["label"]
