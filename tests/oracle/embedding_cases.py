"""Folders of sentence-transformers. write_embeddings.py records the vectors and scores that it gives for them."""

import json
import string
from typing import NamedTuple

from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

from tests import tiny
from tests.oracle import cases
from tests.oracle.tokenizer_cases import BERT_SPECIALS, ROBERTA_SPECIALS

FILE = cases.FOLDER / "embeddings.json"
LONG = "The river rose through the night, and by morning the lower fields were under water. " * 60
TEXTS = ["A cat sat.", "", " Où est <pad> le CAFÉ? [SEP] 東京 ", "Rivers rise when it rains", LONG]
PAIRS = [("Cats?", TEXTS[0]), ("", ""), (TEXTS[3], TEXTS[2]), (LONG, "Wet"), ("Wet?", LONG), (LONG, LONG[:4000])]
WIDTH = 36

ENCODER = {"vocab_size": 140, "hidden_size": WIDTH, "intermediate_size": 50, "num_attention_heads": 6}
ENCODER |= {"num_hidden_layers": 2, "layer_norm_eps": 1e-3, "max_position_embeddings": 72}
BERT = ENCODER | {"model_type": "bert", "architectures": ["BertModel"]}
XLM_ROBERTA = ENCODER | {"model_type": "xlm-roberta", "architectures": ["XLMRobertaModel"], "type_vocab_size": 1}
QWEN = cases.TINY["qwen3"] | {"architectures": ["Qwen3Model"], "max_position_embeddings": 72}
ONE_LABEL = {"id2label": {"0": "LABEL_0"}}
PROMPTS = {"query": "Ask: ", "document": "Doc: "}
IDENTITY = "torch.nn.modules.linear.Identity"


class Case(NamedTuple):
    config: dict
    files: dict  # the contents of its other JSON files, by name
    prompt_name: str | None = None


def embedder(config, pooling, *later, text=None, model=None, prompt_name=None):
    """In the spelling of sentence-transformers 2 to 5. Each later module is a Dense's config, or "Normalize"."""
    kinds = ["Transformer", "Pooling", *(module if module == "Normalize" else "Dense" for module in later)]
    paths = [f"{index}_{kind}" if index else "" for index, kind in enumerate(kinds)]
    files = {f"{path}/config.json": module for path, module in zip(paths[2:], later, strict=True) if "Dense" in path}
    files["modules.json"] = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]
    flags = {"word_embedding_dimension": config["hidden_size"], "pooling_mode_mean_tokens": False}
    files["1_Pooling/config.json"] = flags | pooling
    files["sentence_bert_config.json"] = text or {"max_seq_length": 70}
    files["config_sentence_transformers.json"] = model or {}
    return Case(config, files, prompt_name)


def dense(inputs, outputs, activation="torch.nn.modules.activation.Tanh", bias=True):
    return {"in_features": inputs, "out_features": outputs, "bias": bias, "activation_function": activation}


MEAN = {"pooling_mode_mean_tokens": True}
EMBEDDERS = {
    "bert": embedder(BERT, MEAN, "Normalize"),
    "bert_in_lower_case": embedder(BERT, MEAN, text={"max_seq_length": 20, "do_lower_case": True}),
    "bert_with_projections": embedder(
        BERT, {"pooling_mode_cls_token": True}, dense(WIDTH, 20), dense(20, 12, IDENTITY, bias=False), "Normalize"
    ),
    "bert_without_pooling_its_prompt": embedder(
        BERT,
        MEAN | {"include_prompt": False},
        "Normalize",
        model={"prompts": PROMPTS, "default_prompt_name": "document", "truncate_dim": 10},
    ),
    "xlm_roberta": embedder(XLM_ROBERTA, {"pooling_mode_max_tokens": True}),
    "qwen3": embedder(
        QWEN, {"pooling_mode_lasttoken": True}, "Normalize", model={"prompts": PROMPTS}, prompt_name="query"
    ),
    "qwen3_with_a_mean": embedder(QWEN, MEAN),
}
CROSS_ENCODERS = {
    "bert_scorer": Case(BERT | ONE_LABEL | {"architectures": ["BertForSequenceClassification"]}, {}),
    "xlm_roberta_scorer": Case(
        XLM_ROBERTA
        | ONE_LABEL
        | {"architectures": ["XLMRobertaForSequenceClassification"], "sbert_ce_default_activation_function": IDENTITY},
        {},
    ),
}
TINY = EMBEDDERS | CROSS_ENCODERS

# Real models, each with the commit that its golden values were made from.
REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "233902d25c440f23af6f7d6e94d2946bac0bee0a",
}


def golden(name):
    return json.loads(FILE.read_text())[name]


def texts(name):
    """Those that have a vector. For a model that adds no tokens, an empty text has none."""
    return [text for text, length in zip(TEXTS, golden(name)["lengths"], strict=True) if length]


def _tokenizer(config):
    letters = [*string.ascii_letters, *",.:?"]
    if config["model_type"] == "bert":
        spellings = [*BERT_SPECIALS, *letters, *(f"##{letter}" for letter in letters), "the", "river"]
        return Tokenizer(models.WordPiece({text: id for id, text in enumerate(spellings)}, unk_token="[UNK]"))
    spellings = [*ROBERTA_SPECIALS, *letters, "▁", "▁the", "▁river"]
    return Tokenizer(models.Unigram([(text, -1.0) for text in spellings], unk_id=3))


def write_folder(folder, config, files, shapes):
    tiny.write_model(folder, config, cases.random_tensors(shapes))
    settings = {"pad_token": "</s>", "chat_template": tiny.TEMPLATE}  # An embedder does not apply it.
    if "bert" in config["model_type"]:
        _tokenizer(config).save(str(folder / "tokenizer.json"))
        settings = {"do_lower_case": False, "model_max_length": 70}
    for name, content in {"tokenizer_config.json": settings, **files}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
        if "Dense" in name:
            sizes = {"linear.weight": (content["out_features"], content["in_features"])}
            sizes |= {"linear.bias": (content["out_features"],)} if content["bias"] else {}
            save_file(cases.random_tensors(sizes), (folder / name).with_name("model.safetensors"))
    return folder


def write_tiny(folder, name, files=None):
    """`files` replace some of the case's own."""
    case = TINY[name]
    return write_folder(folder, case.config, case.files | (files or {}), golden(name)["shapes"])
