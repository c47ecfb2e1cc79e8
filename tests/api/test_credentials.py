import json
from urllib.parse import quote

import pytest

from finetune_api.credentials import redacted, redacted_arguments
from finetune_api.names import MOUNTED_SECRETS_VARIABLE, SECRET_VARIABLE_PREFIX

VALUES = ['madeup "é" \\ it\'s/1', "madeup-first\r\nmadeup-second\n", json.dumps({"a": {"b": "madeup-1\nmadeup-2"}})]


@pytest.mark.parametrize("spell", [str, repr, json.dumps, quote, str.encode, str.splitlines])
@pytest.mark.parametrize("value", VALUES)
def test_a_secrets_value_is_hidden_whatever_its_name_and_spelling(value, spell):
    assert "madeup" not in redacted(f"got {spell(value)}.", {f"{SECRET_VARIABLE_PREFIX}0_ANY": value})


def test_so_are_its_fields_and_the_files_of_a_mounted_one(tmp_path):
    (tmp_path / "..data").mkdir()
    (tmp_path / "..data/credentials").write_text("[default]\nkey = madeup-mounted\n")
    environment = {MOUNTED_SECRETS_VARIABLE: json.dumps([str(tmp_path)])}
    environment[f"{SECRET_VARIABLE_PREFIX}URL"] = "postgres://me:madeup%40word@db"
    assert redacted("madeup-mounted madeup@word", environment) == "**** ****"


@pytest.mark.parametrize(
    "value", ["user=a password=madeup host=b", "A=b;AccountKey=madeup12;C=d", "login a password madeup"]
)
def test_so_is_the_password_in_a_connection_string(value):
    assert "madeup" not in redacted("madeup12" if "Key" in value else "madeup", {f"{SECRET_VARIABLE_PREFIX}A": value})


def test_what_only_resembles_a_credential_stays():
    text = "abfss://data@account/x bert-base-cased train_loss"
    assert redacted(text, {"TOKEN_CLASSIFIER": "bert-base-cased", f"{SECRET_VARIABLE_PREFIX}A": "train"}) == text


def test_a_short_value_is_hidden_only_as_a_word():
    environment = {f"{SECRET_VARIABLE_PREFIX}{name}": value for name, value in {"A": "1", "B": "user"}.items()}
    assert redacted("user, users 1", environment) == "****, users 1"


@pytest.mark.parametrize("token", ["hf_" + "a1" * 17, "ghp_" + "a1" * 18, "sk-proj-" + "a1" * 20, "AKIA" + "A1" * 8])
def test_a_well_known_shape_is_hidden_anywhere(token):
    assert redacted(f"Bearer {token}, task-{'a1' * 12}", {}) == f"Bearer ****, task-{'a1' * 12}"


def test_an_option_that_is_named_like_a_credential_hides_its_value():
    words = ["--api-key", "madeup-key", "--db_password=madeup", "a.py --hf-token madeup-hf --max-tokens 12345678"]
    assert redacted_arguments(words) == [
        "--api-key",
        "****",
        "--db_password=****",
        "a.py --hf-token **** --max-tokens 12345678",
    ]
