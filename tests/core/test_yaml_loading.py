import pytest

from gpulse.common.yaml_loading import YamlError, YamlLimits, compose_documents, load_documents

LIMITS = YamlLimits(max_depth=4, max_nodes=50, max_characters=100, characters_per_variable=10)


def test_only_json_numbers_and_a_few_words_are_more_than_text():
    text = "- [1, 0.5, 0123, 1:30, '7', yes, off, ~, !!python/name:os.system x]\n---\n---\na:\n\t1: b"
    assert load_documents(text, LIMITS) == [[[1, 0.5, "0123", "1:30", "7", True, "off", None, "x"]], {"a": {"1": "b"}}]


def test_a_maps_own_keys_win_over_merged_ones_and_the_first_merged_over_the_second():
    text = "- &a {x: 1, y: 1}\n- &b {y: 2, z: 2}\n- {x: 3, <<: [*a, *b]}"
    assert load_documents(text, LIMITS)[0][2] == {"x": 3, "y": 1, "z": 2}


def test_a_node_knows_its_line():
    (root,) = compose_documents("# a comment\na:\n  - b", LIMITS)
    assert [node.start_mark.line + 1 for node in root.value[0]] == [2, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[[[[]]]]]", "line 1: .* nested more than 4 deep"),
        ("[" * 100_000, "line 1: .* nested more than 4 deep"),
        ("- &a [[[]]]\n- [*a]", "line 2: .* nested more than 4 deep"),
        ("&a [*a]", "line 1: .* nested more than 4 deep"),
        ("- &a [1, 1, 1, 1, 1, 1, 1]\n- [*a, *a, *a, *a, *a, *a]", "line 2: .* over 50 names and values"),
        (f"- &a {'x' * 60}\n- *a", "line 2: .* over 100 characters"),
        ("$a" * 9, "line 1: .* over 100 characters"),
        ("a: 1\nb: *hunter2", "line 2: this alias refers to no anchor"),
        ("a: {{ .Values.a }}", "line 1: .* `helm template`"),
        ("a: 'hunter2", "cannot be read"),
        ('a: "hunter2\\UFFFFFFFF"', "cannot be read"),
        ("a: hunter2\x02", "cannot be read"),
    ],
    ids=lambda value: value[:24],
)
def test_an_error_names_the_cause_and_never_quotes_the_file(text, message):
    with pytest.raises(YamlError, match=message) as raised:
        load_documents(text, LIMITS)
    assert "hunter2" not in str(raised.value)
