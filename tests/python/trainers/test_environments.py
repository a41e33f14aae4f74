"""GRPO with `environment_factory`."""

import itertools

import pytest
import tiny
from messages import user

from onefit import GRPOTrainer, OnefitError, SFTTrainer

CALL = '<tool_call>{"name": "add", "arguments": {"step": 2}}</tool_call>'


class Counter:
    def reset(self, start, **_):
        self.total = start

    def add(self, step: int) -> int:
        """Adds.

        Args:
            step: How much.
        """
        self.total += step
        return self.total

    def get_reward(self):
        return self.total

    @property
    def untouched(self):
        raise AssertionError


class Telling(Counter):
    async def reset(self, **row):
        assert "environment" not in row
        self.total = row["start"]
        return f"From {self.total}."

    async def get_reward(self):
        return -self.total


class Mute:
    def reset(self, **_):
        self.total = 0


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return tiny.make_caller(tmp_path_factory.mktemp("caller"), CALL)


@pytest.fixture
def make(closing, caller, training_options):
    def make_trainer(factory, rows, reward=None, **options):
        sizes = {"num_generations": 2, "per_device_train_batch_size": 4, "max_completion_length": 100, "top_k": 1}
        options = training_options | sizes | {"max_tool_calling_iterations": 2, "shuffle_dataset": False} | options
        return closing(GRPOTrainer(caller, reward, train_dataset=rows, environment_factory=factory, **options))

    return make_trainer


def rows_of(*starts):
    return [{"prompt": [user("Count.")], "start": start} for start in starts]


@pytest.mark.parametrize(("turns", "gain"), [(2, 4), (0, 0)])
def test_each_rollout_has_its_own_instance_reset_for_its_row(turns, gain, make):
    made, seen = [], []

    def total(environments, **_):
        seen.append([each.total for each in environments])
        return [1] * len(environments)

    trainer = make(
        lambda: made.append(Counter()) or made[-1],
        rows_of(10, 20, 30, 40),
        total,
        reward_weights=[100],
        max_tool_calling_iterations=turns,
    )
    trainer.train()
    trainer.evaluate(rows_of(50))
    assert seen == [[start + gain for start in starts] for starts in ((10, 10, 20, 20), (30, 30, 40, 40), (50, 50))]
    assert len(made) == 4
    log = trainer.state.log_history[0]
    assert (log["rewards/Counter/mean"], log["reward"]) == (15 + gain, 115 + gain)


def test_rows_choose_their_environment_whose_observation_and_tools_are_in_the_prompt(make):
    def reward(prompts, completions, **columns):
        got.extend(zip(prompts, completions, strict=True))
        assert "tools" not in columns
        return [0] * len(prompts)

    got = []
    rows = [{"environment": "telling", "start": 5}, {"environment": "mute", "prompt": [user("Hush.")], "start": 0}]
    trainer = make({"telling": Telling, "mute": Mute}, rows, reward, max_steps=1)
    assert '"name": "add"' in str(trainer.preview()) and "From 5." in str(trainer.preview())
    trainer.train()
    assert [prompt for prompt, _ in got] == [[user("From 5.")]] * 2 + [[user("Hush.")]] * 2
    assert [each["content"] for each in got[0][1]] == ["", "7", "", "9", ""]
    assert [each["content"] for each in got[2][1]] == [CALL]
    assert trainer.state.log_history[0]["rewards/Telling/mean"] == -9


def test_get_reward_may_be_the_only_reward(make):
    trainer = make(Telling, rows_of(1, 3), max_steps=1)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == -6
    assert "Count.From 1." in str(trainer.preview())


def observing(observations):
    class Observing(Counter):
        def reset(self, **_):
            self.total = 0
            return next(observations)

    return Observing


def test_an_observation_that_the_row_does_not_decide_is_refused(make):
    with pytest.raises(OnefitError, match=r"row 0.*two observations.*seed in each row"):
        make(observing(map(str, itertools.count())), rows_of(1, 2))
    for early in ("same", None):
        trainer = make(observing(itertools.chain([early] * 3, itertools.repeat("other"))), rows_of(1, 2))
        with pytest.raises(OnefitError, match="unforeseen observation"):
            trainer.train()
        trainer.close()


@pytest.mark.parametrize(
    ("factory", "rows", "message"),
    [
        (object, rows_of(1, 2), "no method reset"),
        (Counter(), rows_of(1, 2), "must be a class or a function"),
        (Counter, None, "needs a train_dataset"),
        (Counter, [{"prompt": "Count.", "start": 1}], "prompt of messages"),
        (Counter, [{"prompt": [user("Count.")]}], "reset raised TypeError"),
        (Mute, rows_of(1, 2), "reward_funcs"),
        ({"a": Counter}, rows_of(1, 2), r"environment must be one of \['a'\]"),
        (observing(itertools.repeat(3)), rows_of(1, 2), "must return text or None"),
    ],
)
def test_environments_that_cannot_work_are_refused(factory, rows, message, make):
    with pytest.raises(OnefitError, match=message):
        make(factory, rows)


def test_other_trainers_take_none(caller):
    with pytest.raises(OnefitError, match="environment_factory"):
        SFTTrainer(caller, train_dataset=[{"text": "a"}], environment_factory=Counter)
