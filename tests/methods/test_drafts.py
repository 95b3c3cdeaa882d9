"""Which words are things, and how Verify rewrites a sentence. No model is needed."""

import pytest

from tests.helpers import run_python
from valid_ext import VCD, Verify, parse_method
from valid_ext.errors import InputError
from valid_ext.methods.drafts import Draft
from valid_ext.methods.storage import describe
from valid_ext.things import find_things


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A man eats a hot dog by the stop sign.", ["man", "hot dog", "stop sign"]),
        ("A sink, two teddy bears and skis. They sink.", ["sink", "teddy bears", "skis"]),
        ("The dog's bowl suggests a calm mood in the kitchen scene.", ["dog", "bowl"]),
        ("There are no cars or buses, but a TV is on. A cat isn't on a bed. A cow.", ["TV", "cat", "cow"]),
        ("1. **Woman:** holds a smartphone for RCDote", ["Woman", "smartphone"]),
        ("Der Hund schläft gerade. 一只狗。", []),
        ("No, it is a cat. No dog, car or bus is near.", ["cat"]),
        ("The dog rests.", ["dog"]),
        ("In the photo a man with a camera looks at the camera.", ["man", "camera"]),
        ("", []),
    ],
)
def test_things(text, expected):
    assert [text[thing.start : thing.end] for thing in find_things(text)] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A table of dark wood or marble holds a fork, knife and spoon.", "o s s o o o"),
        ("The dog's tail and legs are near his left hand.", "o p p p"),
        ("**Laptop**: it is near trees.", "o o"),
    ],
)
def test_parts_and_stuff_are_told_from_objects(text, expected):
    assert [thing.kind[0] for thing in find_things(text)] == expected.split()


def test_questions_agree_with_their_noun():
    questions = [
        thing.question.removesuffix(" in the image? Answer yes or no.")
        for thing in find_things("An Apple, a bus of wood and people")
    ]
    assert questions == ["Is there an apple", "Is there a bus", "Is there any wood", "Are there any people"]


def test_finding_things_downloads_nothing():
    run_python("""
        import nltk
        nltk.download = nltk.data.find = None
        from valid_ext.things import find_things
        assert len(find_things("Two zebras see the countertops and giraffes.")) == 3
    """)


def draft(*sentences, prompt="Describe it.", tries=6):
    """Tokens are words. `word/rival:gap` gives one a rival. All sentences but the last are released."""
    made = Draft(" ".join, prompt, tries)
    for i, sentence in enumerate(sentences):
        if i:
            assert made.judge([])
        write(made, sentence)
    return made


def write(made, words):
    for word in words.split():
        word, *rivals = word.split("/")
        made.add(word, [(float(gap), rival) for rival, gap in (each.split(":") for each in rivals)])


def deny(made, name):
    return made.judge([thing for thing in made.things() if thing.name == name])


def test_the_closest_rival_near_the_thing_goes_first_and_then_the_opening():
    made = draft(
        "A cat .", "It/We:3 sits quite calmly/now:0.1 here beside/on:2 a dog/cow:1/pig:5 now/later:0 ."
    )
    assert deny(made, "dog")
    assert (" ".join(made.tokens), made.released) == ("A cat . It sits quite calmly here beside a cow", 3)
    write(made, ".")
    assert deny(made, "cow")
    assert made.tokens[-2:] == ["here", "on"]
    write(made, "a/the:0 horse/bed:0 .")
    assert deny(made, "horse")
    assert made.tokens[3:] == ["It", "sits", "quite", "now"]
    write(made, ".")
    assert made.judge([])
    assert made.released == len(made.tokens) == 8


@pytest.mark.parametrize("tries", [0, 1, 6])
def test_failed_tries_end_the_answer_but_never_leave_it_empty(tries):
    for before, expected in (["A cat ."], "A cat ."), ([], "A dog ."):
        made = draft(*before, "A dog/cow:1 .", tries=tries)
        if tries:
            assert deny(made, "dog")
            write(made, ".")
        assert not deny(made, "cow" if tries else "dog")
        assert (" ".join(made.tokens), made.released) == (expected, 3)


def test_parts_and_stuff_are_not_checked():
    made = draft("A man rests his hand on a table of wood .")
    assert [thing.name for thing in made.things()] == ["man", "table"]


def test_a_yes_or_no_is_neither_changed_nor_added():
    assert draft("Yes , a dog and a cat .").things() == []
    assert [
        thing.name for thing in draft("There is a dog and a cat .", prompt="Is there a dog?").things()
    ] == ["cat"]
    assert [thing.name for thing in draft("Yes .", "A dog .", prompt="Is there a dog?").things()] == ["dog"]
    made = draft("A/No:1 dog .")
    assert deny(made, "dog")
    write(made, ".")
    assert not made.judge([])
    assert made.tokens == ["A", "dog", "."]


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("Is there a dog?", "There are two dogs and a cat ."),
        ("Are there any dogs?", "There is a dog and a cat ."),
        ("Is there a person?", "There are people and a cat ."),
        ("Is there a bus?", "There is a bus and a cat ."),
    ],
)
def test_what_the_prompt_asks_about_stays_in_either_number(prompt, answer):
    assert [thing.name for thing in draft(answer, prompt=prompt).things()] == ["cat"]


def test_a_yes_or_no_in_a_later_sentence_is_neither_changed_nor_added():
    for late in ("Yes , there is a dog .", "**No**, it is a dog .", "It has a dog , so the answer is yes ."):
        assert draft("Let me look .", late).things() == []
    assert [thing.name for thing in draft("A cat .", "No cars are near , but a dog is .").things()] == ["dog"]
    made = draft("Let me look .", "A/No:1 dog .")
    assert deny(made, "dog")
    write(made, ".")
    assert not made.judge([])
    assert " ".join(made.tokens) == "Let me look ."


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("A dog.", True),
        ('He says "hi!"', True),
        ("Dogs: \n", True),
        ("It costs 3.", False),
        ("\n", False),
        ("A dog", False),
    ],
)
def test_sentence_ends(text, ends):
    made = Draft("".join, "", 1)
    made.add(text, [])
    assert made.at_sentence_end == ends


def test_verify_wraps_any_one_method():
    assert parse_method("verify(vcd(alpha=0.5), tries=2)") == Verify(VCD(alpha=0.5), tries=2)
    assert describe(parse_method("verify"))["method"] == {"name": "MaskOnly", "beta": 0.0}
    assert Verify(VCD()).seeded(3).method.seed == 3
    for text in (
        "verify(verify)",
        "verify(3)",
        "verify(threshold=2)",
        "verify(tries=99)",
        "verify(tries=1.5)",
    ):
        with pytest.raises(InputError):
            parse_method(text)
