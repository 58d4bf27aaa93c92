import bz2
import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import io, sparse

import partition as pt

EDGES = {("AVAL", "NA"): 4, ("NA", "AVAL"): 1, ("é#1", "RIM"): 2.5}
ROWS = [("AVAL", "NA", "3"), ("NA", "AVAL", "1"), ("é#1", "RIM", "2.5"), ("AVAL", "NA", "1")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")

    def read(name, content, **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return pt.read_graph(folder / name, **options)

    return read


def by_name(graph):
    matrix, sources, targets = graph
    return {(sources[s], targets[t]): value for (t, s), value in matrix.todok().items()}


@given(
    separator=st.sampled_from([",", ", ", ";", "\t", " ", "   ", "|", " \t"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", " \n", "\n\n", "\n# a note, with a comma\n"]),
    above=st.sampled_from(["", "\ufeff", "sep=;\n", "# from source to target\n", "My edges\n\n"]),
    quote=st.sampled_from(["", '"']),
    header=st.sampled_from([("Source", "TARGET", "n"), ("source", "target", "N"), None]),
    trailing=st.booleans(),
)
def test_a_table_as_it_is_saved_gives_the_clean_graph(
    read, separator, ending, above, quote, header, trailing
):
    rows = [header, *ROWS, ("", "", "")] if header else ROWS
    lines = (separator.join(quote + x + quote for x in row) + separator * trailing for row in rows)
    above = above if header or above[:1] in "\ufeff#" else ""
    columns = {"value": "n"} if header else {"source": 0, "target": 1, "value": 2}
    graph = read("edges.csv", above + ending.join(lines), **columns)
    assert (by_name(graph), graph[1], graph[2]) == (
        EDGES,
        ["AVAL", "NA", "é#1"],
        ["NA", "AVAL", "RIM"],
    )


def test_other_columns_quoted_separators_and_compression(read):
    text = ',kind,Post,Pre\n0,gap,"a, b",c d\n1,,c d,"a, b"\n2,gap,"a, b",c d\n'
    graph = read("edges.csv.gz", gzip.compress(text.encode()), source="pre", target="post")
    assert by_name(graph) == {("c d", "a, b"): 1, ("a, b", "c d"): 1}


def test_numbers_as_names_under_a_header_that_is_a_comment(read):
    text = "# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n2\t0\n0.0\t1\n"
    for columns in ({"source": "FromNodeId", "target": "ToNodeId"}, {"source": 0, "target": 1}):
        assert by_name(read("snap.txt", text, **columns)) == {(2, 0): 1, (0, 1): 1}
        matrix, *names = read("snap.txt", text, **columns, sources=range(3), targets=[*"210"])
        assert (matrix.nonzero()[0].tolist(), names) == ([1, 2], [[0, 1, 2], [*"210"]])
    assert read("zeros.csv", "source,target\n007,1\n7,1\n")[1] == ["007", "7"]


@pytest.mark.parametrize(
    "text",
    [
        "# source\ttarget\n1\t2\n# source\ttarget\n2\t3\n",
        "source target\n1 2\n# source target\n2 3\n",
        "source,target\n1,2\nsource,target\n2,3\n",
    ],
)
def test_files_that_were_joined_keep_all_their_edges(read, text):
    assert by_name(read("joined.txt", text)) == {(1, 2): 1, (2, 3): 1}


def test_edges_that_are_called_undirected_lead_both_ways(read, caplog):
    text = "Source,Target,Type,Weight\na,b,Undirected,2\nb,c,Directed,3\nc,c,undirected,4\n"
    graph = read("gephi.csv", text, value="weight")
    assert by_name(graph) == {("a", "b"): 2, ("b", "a"): 2, ("b", "c"): 3, ("c", "c"): 4}
    assert graph[1] == graph[2] == [*"abc"] and not caplog.text
    text = "Source,Target,Type\na,x,Undirected\nx,b,Undirected\n"
    graph = read("gephi.csv", text, sources=[*"ab"], targets=["x"])
    assert by_name(graph) == {("a", "x"): 1, ("b", "x"): 1}


@pytest.mark.parametrize(
    "text", ["a;b;2,5\nb;a;1,125", "a\tb\t2,5\nb\ta\t1,125", 'a,b,"2,5"\nb,a,"1,125"']
)
def test_decimal_commas(read, text):
    graph = read("a.csv.bz2", bz2.compress(text.encode()), source=0, target=1, value=2)
    assert by_name(graph) == {("a", "b"): 2.5, ("b", "a"): 1.125}


WIRING = pd.DataFrame([[0, 2.5, 0], [1, 0, 0], [0, 3, 4]], *[["AVAL", "NA", "R 1"]] * 2)


@pytest.mark.parametrize(
    "text",
    [
        WIRING.to_csv(),
        WIRING.to_csv(sep=";", decimal=",", index_label="pre\\post"),
        WIRING.to_csv(sep=" ", index_label=False),
        WIRING.iloc[:, ::-1].to_csv(sep="\t"),
        "Synapses,,,,\n# a note\n" + WIRING.replace(0, np.nan).to_csv().replace("\n", ",\r\n"),
    ],
)
def test_an_adjacency_matrix_with_names(read, text):
    for rows, expected in ("sources", WIRING.T), ("targets", WIRING):
        matrix, sources, targets = read("wiring.csv", text, rows=rows)
        assert sources == targets == [*WIRING.index]
        assert (matrix.toarray().tolist(), matrix.nnz) == (expected.to_numpy().tolist(), 4)
    with pytest.raises(ValueError, match="rows='sources' or rows='targets'"):
        read("wiring.csv", text)


def test_a_symmetric_matrix_needs_no_direction_and_sides_may_differ(read):
    both = WIRING + WIRING.T
    np.testing.assert_array_equal(read("both.csv", both.to_csv())[0].toarray(), both)
    matrix, *names = read("muscles.csv", ",7,8,9\n1,0,5,0\n2,0,0,0\n", rows="sources")
    assert (matrix.toarray().tolist(), names) == ([[0, 0], [5, 0], [0, 0]], [[1, 2], [7, 8, 9]])


def test_gene_sets_with_weights_and_only_the_genes_of_the_data(read):
    text = "a\t\tTP53,1.0\tMYC,-5e-1\tEGFR,.25\nb\t\tTP53,2\tKRAS, 1\n"
    graph = read("sets.gmt", text, sources=["MYC", "APOE", "TP53"], drop_unlisted=True)
    assert graph[0].toarray().tolist() == [[-0.5, 0, 1], [0, 0, 2]]
    with pytest.raises(ValueError, match=r"'EGFR', which is not in sources.*drop_unlisted=True"):
        read("sets.gmt", text, sources=["MYC", "APOE", "TP53"])


@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_matrix_market_is_scipys(read, symmetry, tmp_path):
    matrix = sparse.random_array((9, 9), density=0.1, rng=0, dtype=np.float32)
    matrix = matrix + matrix.T if symmetry == "symmetric" else matrix
    io.mmwrite(tmp_path / "a.mtx", matrix, symmetry=symmetry)
    text = "\ufeff" + (tmp_path / "a.mtx").read_text().replace("\n", " \r\n")
    found, sources, targets = read("a.MTX", text)
    np.testing.assert_array_equal(found.toarray(), matrix.toarray())
    assert sources == targets == [*range(1, 10)]


@pytest.mark.parametrize(
    ("text", "weights"),
    [
        ("% a path\n5 2\n3\n\n1 4 \n% again\n3\n\n\n\n", (1, 1)),
        ("5 2\r\n3\r\n\r\n1\t4\r\n3", (1, 1)),
        ("5 2 001\n3 7\n\n1 7 4 2\n3 2\n", (7, 2)),
        ("5 2 10\n4 3\n4\n4 1 4\n4 3\n4\n", (1, 1)),
        ("5 2 111 2\n1 5 5 3 7\n1 5 5\n1 5 5 1 7 4 2\n1 5 5 3 2\n1 5 5\n", (7, 2)),
    ],
)
def test_metis_with_any_weights(read, text, weights):
    graph, (a, b) = read("mesh.graph", text), weights
    assert (by_name(graph), graph[0].shape) == (
        {(1, 3): a, (3, 1): a, (3, 4): b, (4, 3): b},
        (5, 5),
    )


def test_gene_sets(read):
    text = 'lipids\t"fat, in short"\tAPOE\tLDLR \tAPOE\t\t\nempty\tna\nbrain\t\tAPOE,1.0\n\n'
    matrix, genes, sets = read("sets.gmt", text, sources=["LDLR", "TP53", "APOE"])
    assert (matrix.toarray().tolist(), sets) == (
        [[1, 0, 1], [0, 0, 0], [0, 0, 1]],
        ["lipids", "empty", "brain"],
    )
    assert genes == ["LDLR", "TP53", "APOE"]


ROWS_SEND = {"rows": "sources"}
POSITIONS, BANNER = {"source": 0, "target": 1}, "%%MatrixMarket matrix coordinate pattern general\n"


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "a,b\nb,c\n", {}, "no line has all of the columns.*'a,b'.*source=0, target=1"),
        ("a.csv", "From,To\na,b\n", POSITIONS, "line 1, 'From,To', looks like a header"),
        ("a.csv", "u,v\n1,2\n2,3\n", POSITIONS, "looks like a header"),
        ("a.csv", "a,b\n", {"source": 0}, "with positions, target is 'target'"),
        ("a.csv", "a,b\n", {"source": 0, "target": 2}, "has 2 columns, and the positions need 3"),
        ("a.csv", "a,b\n", {"source": 0, "target": 0}, "names a column twice"),
        ("a.csv", "source,target,Source\na,b,c\n", {}, "the column 'source' twice"),
        ("a.csv", "source,target\n\na,b\nc\n", {}, "line 4, 'c', has no target"),
        ("a.csv", "source,target\na,b,c\n", {}, "line 2, .* more columns than the 2"),
        ("a.csv", 'source,target\n"a,b\nc,d\n', {}, "line 2, .* an open quote"),
        ("a.csv", "source,target\n#N/A,b\n", {}, "may be a comment or an edge"),
        ("a.csv", "source,target\na,b # note\n", {}, "ends in a comment"),
        ("a.csv", "source,target\n1,2 #note\n", {}, "ends in a comment"),
        ("a.csv", "source,target\n99999,1e+05\n", {}, "scientific notation"),
        ("a.csv", "source,target\na,#N/A\n", {}, "a spreadsheet's error"),
        ("a.csv", "source,target\n1,2\n1,NA\n", {}, "line 3.*lacks a site's number"),
        ("a.txt", "source target n\nc  2\n", {}, "fewer columns than the 3"),
        ("a.txt", "a -> b\n", POSITIONS, "an arrow"),
        ("a.txt", "A B 0,5\nB C 1,5\n", POSITIONS, "may have spaces or ','"),
        ("a.txt", "sp|P1|A sp|P2|B\n", POSITIONS, r"may have spaces or '\|'"),
        ("a.txt", "(0, 0) (1, 0) {}\n", POSITIONS, "may have spaces or ','"),
        ("a.txt", "x y score\na b 1\nb c 2\n", POSITIONS, "looks like a header"),
        ("a.csv", '"V1","V2"\na,b\n', POSITIONS, "looks like a header"),
        ("a.csv", ",0,1\n0,5,6\n1,6,7\n", {"source": 1, "target": 2}, "looks like a header"),
        ("a.txt", f"{BANNER}2 2 1\n1 2\n", POSITIONS, r"end its name in \.mtx"),
        ("a.mtx", BANNER.replace("pattern", "real") + "2 2 1\n1 2 0,5\n", {}, "not real entries"),
        ("a.mtx", BANNER.replace("pattern", "integer") + "2 2 1\n1 2 0.5\n", {}, "not integer"),
        ("a.csv", "source;target;n\na;b;1,500\n", {"value": "n"}, "line 2.*or for thousands"),
        ("a.csv", "source;target;n\na;b;1,5\na;c;1.200", {"value": "n"}, "line 2.*with points"),
        ("a.csv", "source,target,n\na,b,inf\n", {"value": "n"}, "line 2.*no finite number"),
        ("a.csv", "source,target\n1,720575940600000000.0\n", {}, "saved as a float"),
        ("a.csv", "0,1\n2,3\n", ROWS_SEND, "line 1.* put names above and before"),
        ("a.csv", ",a,b\na,1,2\nb,3\n", ROWS_SEND, "line 3.* not a name and 2 cells"),
        ("a.csv", ",a,b\na,1,x\n", ROWS_SEND, "line 2.*no finite number"),
        ("a.csv", ",a,a\nb,1,2\n", ROWS_SEND, "two of its columns are named 'a'"),
        ("a.csv", ",a,b\na,1,2\nTotal,1,2\n", ROWS_SEND, "'Total', which may hold the sums"),
        ("a.csv", ",a,b\n,1,2\n", ROWS_SEND, "line 2.* lacks a name"),
        ("a.csv", ",a,b\na,0,0\n", ROWS_SEND, "it has no edges"),
        ("a.csv", "", ROWS_SEND, "it has no matrix"),
        ("a.csv", "", {"rows": "source"}, "did you mean 'sources'"),
        ("a.gmt", "a\t\tTP53,1,5\n", {}, "may be a weight or part of the name"),
        ("a.gmt", "a\t\tTP53\tIL1,2\n", {}, "may be a weight or part of the name"),
        ("a.gmt", "a\t\tTP53,1.0\tTP53,2.0\n", {}, "two weights for 'TP53'"),
        ("a.csv", "source,target\n", {}, "it has no edges"),
        ("a.csv", "", POSITIONS, "it has no edges"),
        ("a.csv", "source,target\na,b\n", {"sources": ["b"]}, "'a', which is not in sources"),
        ("a.csv", "source,target\né,b\n".encode("cp1252"), {}, "not UTF-8"),
        ("a.txt", "source\ttarget\n".encode("utf-16-le"), {}, "not UTF-8"),
        ("a.mtx", f"{BANNER}{10**12} 2 1\n1 1\n", {}, "the limit is 100,000,000 a side"),
        ("a.mtx", f"{BANNER}2 2 {10**12}\n1 1\n", {}, "must hold them all"),
        ("a.mtx", f"{BANNER}2 2 2\n1 1\n", {}, "cannot be read as a graph"),
        ("a.mtx", BANNER, {"value": "n"}, "has no columns"),
        ("a.graph", "3 2\n2\n1\n", {}, "promises 2 edges"),
        ("a.graph", "4 1\n\n2\n1\n", {}, "promises 1 edges.*a blank line is a node"),
        ("a.graph", "2 1\n1\n0\n", {}, "line 3 does not list neighbours from 1 to 2"),
        ("a.graph", "2 1\n2\n1.0\n", {}, "line 3 is '1.0'"),
        ("a.graph", f"{10**12} 1\n2\n1\n", {}, "the limit is 100,000,000"),
        ("a.gmt", "a,na,b,c\n", {}, "line 1 .* with tabs between"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, name, content, options, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, content, **options)
