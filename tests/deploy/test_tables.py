from gpulse.common.tables import format_table


def test_a_cell_is_never_read_as_markup_and_cannot_control_the_terminal(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    rows = [("[bold]a[/] :smile:", "[/x]"), ("日本\n\x1b[2J", "")]
    assert format_table(("NAME", ""), rows).splitlines() == ["NAME", "[bold]a[/] :smile:  [/x]", "日本 ?[2J"]


def test_columns_line_up_and_are_not_cut_to_the_terminals_width(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    long = "word " * 500 + "end"
    assert format_table(("A", "B"), [("日本", ""), ("x", long)]).splitlines() == ["A     B", "日本", f"x     {long}"]
