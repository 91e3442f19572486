"""From a file of text to the kind of examples that it and the model imply."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from holdall.base.errors import InputError
from holdall.data.examples import Examples
from holdall.data.label_sets import LabelSets, holds_sets, label_columns
from holdall.data.labels import Labels
from holdall.data.lines import TextFile
from holdall.data.pairs.columns import has_names_over_prose, pair_columns, pairs_in
from holdall.data.pairs.examples import PairExamples
from holdall.data.request import Request
from holdall.data.suffixes import DELIMITERS, JSON_LINES, PARQUET, PLAIN_TEXT, WORKBOOKS, kind_of
from holdall.data.tables.column_names import key_of
from holdall.data.tables.columns import Columns, listed
from holdall.data.tables.delimited import Delimited
from holdall.data.tables.layout import begins_as_table, find_layout
from holdall.data.tables.table import JsonLines, Table
from holdall.data.tags.examples import Sentence, TaggedExamples
from holdall.data.tags.sources import of_conll, of_word_lists, runs_tagger, texts_in
from holdall.data.text.chat_examples import ChatExamples, WholeChats
from holdall.data.text.chats import Spelling
from holdall.data.text.corpus import END_OF_DOCUMENT, Corpus
from holdall.data.text.texts import TextExamples
from holdall.data.text.tokens import TokenInputs
from holdall.description import describe
from holdall.description.signature import CONTINUING, PAIRED

MESSAGES = "messages"
_FOR_ANY_TEXT = ("--max-length", "--encoding")


def open_text(request: Request, rows: TextFile | None = None) -> Examples:
    """The examples of a text file, or of `rows` that came from memory."""
    if request.label_column is not None and not request.is_training:
        raise InputError("--label-column is for training, and a run reads no labels; leave it out")
    # Any process that tells the encoding has ended before this one grows by the tokenizer.
    file = rows or TextFile(request.path, request.encoding, request.skip_bad_rows, request.scratch_dir)
    like = request.like
    if rows and not like and (request.encoding is not None or not request.header):
        raise InputError("encoding and header are for files, and this data is in memory; leave them out")
    inputs = TokenInputs(
        request,
        like.inputs.tokenizer
        if isinstance(like, TextExamples | PairExamples | TaggedExamples | Corpus | ChatExamples)
        else None,
    )
    notes = [*file.notes]
    try:
        examples: Examples | None = of_conll(request, inputs, file, kind_of(request.path))
        table = None if examples else JsonLines(file) if rows else table_in(request, file)
        if examples is None:
            examples = _of_table(request, inputs, table, notes) if table else _of_plain_text(request, inputs, file)
        if request.is_training and not request.like and not request.keeps_head:
            inputs.prepare_record(request.scratch_dir, continued=examples.loss in CONTINUING)
    except InputError as error:
        if left_out := file.bad_rows.skipped():  # Which may be why too little is left.
            raise InputError(f"{error} [{left_out}]") from None
        raise
    finally:
        inputs.tokenizer.close()
    if request.keeps_head or not request.is_training:
        examples.table = table
    if isinstance(examples, TextExamples):
        examples.unit = file.unit
    examples.notes = [*notes, *file.bad_rows.notes(), *examples.notes]
    return examples


def _may_continue(request: Request) -> bool:
    return request.loss in CONTINUING or (request.loss is None and describe(request.model).is_language_model)


def _expected_columns(request: Request) -> Sequence[str]:
    """The columns that the text came from in training. Only a language model's documents can join over two."""
    columns = request.like.text_columns if request.like else describe(request.model).text_columns
    return columns if len(columns) <= 2 or (request.is_training and _may_continue(request)) else ()


def table_in(request: Request, file: TextFile) -> Table | None:
    """The file as a table, or None if it is plain text."""
    suffix = kind_of(request.path)
    if suffix in (*WORKBOOKS, *PARQUET) and request.encoding is not None and not request.like:
        raise InputError(f"--encoding does not apply to {suffix} files, which state their own; leave it out")
    if suffix in (*JSON_LINES, *PARQUET):
        if not request.header and not request.like:
            kind = "Parquet" if suffix in PARQUET else "JSON Lines"
            raise InputError(f"--no-header does not apply to {kind}, where each value has its name; leave it out")
        return JsonLines(file)
    given = [*request.text_columns, *request.label_columns]
    expected = _expected_columns(request)
    may_be_plain = suffix in PLAIN_TEXT and not given and (not request.is_training or _may_continue(request))
    if may_be_plain and (request.is_training or not begins_as_table(file, request.header, expected)):
        return None
    kind_of_table = Delimited
    if suffix in WORKBOOKS:
        from holdall.data.tables.sheet import Sheet, sheet_layout

        kind_of_table, layout = Sheet, sheet_layout(file, request.header, given, expected)
    else:
        layout = find_layout(file, DELIMITERS.get(suffix, "\t"), request.header, given, expected)
    table = kind_of_table(file, layout)
    is_sure = layout.is_sure or (request.loss in PAIRED and has_names_over_prose(table))
    if request.header and not is_sure and not request.text_columns:
        raise InputError(
            f"cannot tell whether {file.unit} {layout.header.line} of {request.path!r} is a header "
            f"({listed(layout.header.cells)}); if it names the columns, name one with --text-column, "
            "and if it is a row of data, give --no-header"
        )
    return table


def _of_plain_text(request: Request, inputs: TokenInputs, file: TextFile) -> Examples:
    if request.is_training:
        if not request.like:
            request.refuse("running text, which has no rows", *_FOR_ANY_TEXT)
        return Corpus(request, inputs, (piece.encode() for piece in file.pieces()))
    if len(expected := _expected_columns(request)) > 1 and not describe(request.model).is_language_model:
        raise InputError(f"the model learnt from pairs of texts; give it a table with the columns {listed(expected)}")

    def lines() -> Iterator[tuple[int, str]]:
        for line, text in file.lines():
            with file.bad_rows:
                file.require_text(line, text)
                if text.strip():
                    yield line, text

    if runs_tagger(request):
        return TaggedExamples(request, inputs, file, (Sentence(line, text.rstrip()) for line, text in lines()), None)
    return TextExamples(request, inputs, ((str(line), text.strip()) for line, text in lines()))


def _of_chats(request: Request, inputs: TokenInputs, table: Table) -> Examples | None:
    """The table's chats, if it has any, and the user has not named columns of plain text."""
    may_chat = request.is_training and _may_continue(request)
    messages = [name for name in table.names if key_of(name) == MESSAGES] if isinstance(table, JsonLines) else []
    if messages and not may_chat and not request.text_columns:
        raise InputError(f"{request.path!r} holds chats, which are for training a language model with causal_lm")
    names_columns = request.text_columns or (request.label_column is not None and not messages)
    if not may_chat or (names_columns and request.loss != "dpo"):
        return None
    if request.chat_version == 1 and request.train_on != "assistant":
        return WholeChats(request, inputs, table, messages[0]) if isinstance(table, JsonLines) and messages else None
    if not (spelling := Spelling(table, request.loss)).columns:
        return None
    if not request.like:
        flags = () if spelling.is_pair else ("--train-on",)
        request.refuse("pairs of answers" if spelling.is_pair else "chats", *_FOR_ANY_TEXT, "--skip-bad-rows", *flags)
    return ChatExamples(request, inputs, table, spelling)


def _of_table(request: Request, inputs: TokenInputs, table: Table, notes: list[str]) -> Examples:
    if chats := _of_chats(request, inputs, table):
        return chats
    if request.train_on is not None and not request.like:
        raise InputError(f"--train-on is for chats, and {request.path!r} is read as a table of texts; leave it out")
    if len(request.label_columns) > 1 and request.loss not in (None, "bce"):
        raise InputError(f"a column for each label is for bce, but the loss is {request.loss}; name only one")
    if request.is_training and (found := pairs_in(request, table)):
        return PairExamples(replace(request, loss=found[0]), inputs, table, found[1])
    if not request.text_columns and describe(request.model).reranker_activation:
        pair = pair_columns(request, table)
        request = replace(request, text_columns=pair.texts) if pair and len(pair.texts) == 2 else request
    if tagged := of_word_lists(request, inputs, table):
        return tagged
    expected = _expected_columns(request)
    # Further training may be for another task, but a run or an evaluation is of this one.
    insists = bool(expected) and (not request.is_training or (bool(request.like) and request.loss != "causal_lm"))
    may_classify = request.is_training and (request.label_columns or not _may_continue(request))
    labelled = label_columns(request, table) if may_classify else []
    columns = Columns(
        table, request.text_columns, None if labelled else request.label_column, expected, insists, labelled
    )
    texts = columns.texts
    examples: Examples
    if runs_tagger(request) and len(texts) == 1:
        examples = TaggedExamples(request, inputs, table.file, texts_in(table, texts[0]), None)
    elif not request.is_training:
        examples = TextExamples(request, inputs, ([str(line), *cells] for line, cells in table.rows(texts)))
    elif request.loss == "causal_lm" or (_may_continue(request) and not labelled and not columns.has_label):
        if request.label_column is not None:
            texts = [*texts, columns.label()]  # Such as a prompt's completion, which is to be learnt with it.
        examples = Corpus(request, inputs, _documents(table, texts))
    else:
        labelled = labelled or [columns.label()]
        examples = _with_labels(request, inputs, table, texts, labelled)
    unused = [name for name in table.names if name and name not in (*texts, *labelled)]
    notes.append(
        f"{request.path}: text from {' and '.join(map(repr, texts))}"
        + f", labels from {listed(labelled)}" * bool(labelled)
        + f"; not used: {listed(unused)}" * bool(unused)
    )
    if examples.loss == "mse" and not request.loss and texts[1:] and describe(request.model).gives_embeddings:
        notes.append("the model will read both texts together; to keep it an embedding model, give --loss cosine")
    examples.text_columns, examples.label_columns = tuple(texts), tuple(labelled)
    return examples


def _with_labels(
    request: Request, inputs: TokenInputs, table: Table, texts: Sequence[str], labelled: Sequence[str]
) -> TextExamples:
    if not request.keeps_head:
        inputs.add_mask(request)
    if len(labelled) > 1 or holds_sets(request, table, labelled[0]):
        sets = LabelSets(request, table, labelled, texts)
        return TextExamples(request, inputs, ([str(line), *cells] for line, cells in sets.rows()), sets)
    label = labelled[0]
    labels = Labels(request, label, table.file.error, are_cells=True, declared=table.file.class_names.get(label, ()))
    if request.skip_bad_rows and not request.loss:  # Only all the labels together show which are stray.
        deque(_labelled(table, texts, label, labels), maxlen=0)
        labels.start_again()
        table.bad_rows.clear()
    return TextExamples(request, inputs, _labelled(table, texts, label, labels), labels)


def _documents(table: Table, texts: Sequence[str]) -> Iterator[bytes]:
    for line, cells in table.rows(texts):
        if any(cells):
            yield "\n".join(cells).encode() + END_OF_DOCUMENT
        else:
            table.bad_rows.remark(line, "left out {} row(s) with no text")


def _labelled(table: Table, texts: Sequence[str], label: str, labels: Labels) -> Iterator[list[str]]:
    for line, cells in table.rows([label, *texts]):
        with table.bad_rows:
            labels.add(cells[0], line)
            yield [str(line), *cells]
