import partition as pt


def test_the_table_has_a_row_for_each_layer_and_keeps_names_as_text():
    name = "[bold]:smile:[/x] " + "long" * 30
    model = pt.sequential((1000, 1), pt.Local(2, 3, name=name), pt.Local(1, 3, name="b"))
    lines = str(pt.plan(model, 2, 10)).splitlines()
    assert lines[0] == "15,000 parameters on 2 devices, batch size 10"
    assert lines[4].split() == [*name.split(), "1000×2", "outputs", "8,000", "-", "1.00"]
    # One site each way, of 2 features and 10 examples, forward and backward; then the output.
    assert lines[5].split() == ["b", "1000×1", "outputs", "7,000", "80.3", "kB", "1.00"]
