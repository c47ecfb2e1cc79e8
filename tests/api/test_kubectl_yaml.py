import pytest

from finetune_api.kubectl_yaml import MAX_BYTES, InvalidYaml, parse_documents


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2e-5", 2e-5),
        ("'2e-5'", "2e-5"),
        ("2.0", 2),
        ("12_000", 12000),
        ("12Gi", "12Gi"),
        ("12:30", "12:30"),
        ("2026-01-01", "2026-01-01"),
        ("no", False),
        ("y", True),
        ("1.2.3", "1.2.3"),
    ],
)
def test_scalars_are_read_as_kubectl_reads_them(text, value):
    (read,) = parse_documents(f"a: {text}".encode())
    assert (read["a"], type(read["a"])) == (value, type(value))


def test_nulls_and_empty_documents_vanish_and_anchors_work():
    assert parse_documents(b"---\n---\na:\nb: &x {c: 1}\nd: {<<: *x, e: 2}") == [{"b": {"c": 1}, "d": {"c": 1, "e": 2}}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_from_windows(encoding):
    assert parse_documents("a: é\r\nb: 1\r\n".encode(encoding)) == [{"a": "é", "b": 1}]


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"a: 1\na: 2", "line 2: a is set twice", id="duplicate"),
        pytest.param(b"a:\n\tb: 1", "line 2, column 1.*not tabs", id="tab"),
        pytest.param(b"a: 1\nb: \xe9", "line 2: the text is not UTF-8", id="encoding"),
        pytest.param(b"[" * 5000, "nested more than 32", id="deep"),
        pytest.param(b"a: &a [*a]", "nested more than 32", id="endless"),
        pytest.param(LAUGHS.encode(), "more than 100,000 values", id="aliases"),
        pytest.param(
            b"a: &a " + b"x" * 10**5 + b"\nb: [" + b"*a," * 99 + b"]", "4,194,304 characters", id="long alias"
        ),
        pytest.param(b"---\n" * 1001, "more than 1,000 documents", id="documents"),
        pytest.param(
            b"---\n".join([LAUGHS[: LAUGHS.index("a5")].encode()] * 9), "100,000 values", id="in each document"
        ),
        pytest.param(b"#" * (MAX_BYTES + 1), "larger than 1 MiB", id="large"),
        pytest.param(b"a: {{ name }}", "a key must be plain text", id="template"),
        pytest.param(b"a: !!python/name:os.getcwd", "could not determine a constructor", id="tag"),
        pytest.param(b"\x00\x01", "is not YAML", id="binary"),
    ],
)
def test_refusals(content, message):
    with pytest.raises(InvalidYaml, match=message):
        parse_documents(content)
