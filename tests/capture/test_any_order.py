"""Timing, untiming, copying and stopping, in any order, change no behaviour."""

import copy
import pickle

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from planted import rows
from test_methods import CASES, entries

from timepatch import (
    Recorder,
    time_method,
    time_method_class,
    untime_method,
    untime_method_class,
)
from timepatch._patching import patches

cases = st.sampled_from(sorted(CASES))
choices = st.integers(0, 99)


def pick(items, choice):
    return items[choice % len(items)]


def count(recorder):
    """Most recorders here see nothing, and building their empty tables would take most time."""
    return len(rows(recorder)) if recorder._session.journal.written else 0


class Timing(RuleBasedStateMachine):
    """Beside the real thing runs a plain account of what each recorder should have seen."""

    def __init__(self):
        super().__init__()
        classes = {cls for cls, _, _ in CASES.values()}
        self.objects = {cls: [cls(), cls()] for cls in classes}
        self.expected = {case: self.outcome(case, CASES[case][0]()) for case in CASES}
        self.originals = [target for pair in self.objects.values() for target in pair]
        for target in self.originals:
            pickle.dumps(target)  # pickle leaves a note of its own on a class, the first time
        self.start = [entries(target) for target in self.originals]
        self.recorders = [Recorder()]
        self.due = {self.recorders[0]: 0}
        self.timed = []  # recorder, instance or class, name

    @staticmethod
    def outcome(case, target):
        result = CASES[case][2](target)
        return result is type(target) if isinstance(result, type) else result

    def target(self, case, choice):
        return pick(self.objects[CASES[case][0]], choice)

    @rule()
    def new_recorder(self):
        self.recorders.append(Recorder())
        self.due[self.recorders[-1]] = 0

    @precondition(lambda self: self.recorders)
    @rule(case=cases, choice=choices, which=choices, whole_class=st.booleans())
    def time(self, case, choice, which, whole_class):
        target, recorder = self.target(case, choice), pick(self.recorders, which)
        name = CASES[case][1]
        (time_method_class if whole_class else time_method)(target, name, recorder=recorder)
        subject = type(target) if whole_class else target
        if not any(r is recorder and s is subject and n == name for r, s, n in self.timed):
            self.timed.append((recorder, subject, name))

    @precondition(lambda self: self.timed)
    @rule(choice=choices)
    def untime(self, choice):
        _, subject, name = pick(self.timed, choice)
        newest = max(i for i, (_, s, n) in enumerate(self.timed) if s is subject and n == name)
        untime = untime_method_class if isinstance(subject, type) else untime_method
        assert untime(subject, name) is self.timed.pop(newest)[0]

    @rule(case=cases, choice=choices)
    def call(self, case, choice):
        self.use(case, self.target(case, choice))

    @precondition(lambda self: self.timed)
    @rule(choice=choices, which=choices)
    def call_something_timed(self, choice, which):
        _, subject, name = pick(self.timed, choice)
        cls = subject if isinstance(subject, type) else type(subject)
        case = next(c for c, (base, n, _) in CASES.items() if n == name and issubclass(cls, base))
        self.use(case, self.target(case, which) if subject is cls else subject)

    def use(self, case, target):
        assert self.outcome(case, target) == self.expected[case]
        watching = {
            recorder
            for recorder, subject, name in self.timed
            if name == CASES[case][1]
            and (isinstance(target, subject) if isinstance(subject, type) else subject is target)
        }
        for recorder in watching:
            self.due[recorder] += 1

    @rule(case=cases, choice=choices, how=st.sampled_from(["copy", "deepcopy", "pickle"]))
    def duplicate(self, case, choice, how):
        target = self.target(case, choice)
        if how != "pickle":
            self.objects[CASES[case][0]].append(getattr(copy, how)(target))
        elif type(target) is CASES[case][0]:  # a subclass made here has no name to pickle by
            data = pickle.dumps(target)
            assert b"timepatch" not in data
            self.objects[type(target)].append(pickle.loads(data))

    @rule(case=cases, choice=choices)
    def subclass(self, case, choice):
        derived = type("Derived", (type(self.target(case, choice)),), {})
        self.objects[CASES[case][0]].append(derived())

    @precondition(lambda self: self.recorders)
    @rule(which=choices)
    def stop(self, which):
        recorder = self.recorders.pop(which % len(self.recorders))
        recorder.stop()
        self.timed = [entry for entry in self.timed if entry[0] is not recorder]
        assert count(recorder) == self.due[recorder]

    @invariant()
    def nothing_is_stored_on_an_instance(self):
        assert [entries(target)[0] for target in self.originals] == [s[0] for s in self.start]

    def teardown(self):
        for recorder in self.recorders:
            recorder.stop()
        assert list(map(count, self.recorders)) == [self.due[r] for r in self.recorders]
        assert [entries(target) for target in self.originals] == self.start
        assert not patches._laid


TestTiming = Timing.TestCase
TestTiming.settings = settings(
    max_examples=25,
    stateful_step_count=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
