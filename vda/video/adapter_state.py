"""The state machine of `OnlineLearner`: which model serves, and whether it searches `models/`."""

from enum import Enum, auto


class AdapterState(Enum):
    """In a revalidating state, each round also validates the retained models in `models/`."""

    ORIGINAL = auto()
    ADAPTED = auto()
    ORIGINAL_REVALIDATING = auto()
    ADAPTED_REVALIDATING = auto()

    @property
    def is_adapted(self) -> bool:
        return self in (AdapterState.ADAPTED, AdapterState.ADAPTED_REVALIDATING)

    @property
    def is_revalidating(self) -> bool:
        return self in (AdapterState.ORIGINAL_REVALIDATING, AdapterState.ADAPTED_REVALIDATING)


class Transition(Enum):
    """The events that change an `AdapterState`."""

    PROMOTE = auto()  # a candidate or a retained model has passed validation
    ROLL_BACK = auto()  # the serving model has scored below the original
    RESET = auto()  # drift was detected, the run resumed, or a user intervened
    END_REVALIDATION = auto()  # a trained model was restored, or the rounds are used up


TRANSITIONS: dict[Transition, dict[AdapterState, AdapterState]] = {
    Transition.PROMOTE: {
        AdapterState.ORIGINAL: AdapterState.ADAPTED,
        AdapterState.ADAPTED: AdapterState.ADAPTED,
        AdapterState.ORIGINAL_REVALIDATING: AdapterState.ADAPTED_REVALIDATING,
        AdapterState.ADAPTED_REVALIDATING: AdapterState.ADAPTED_REVALIDATING,
    },
    Transition.ROLL_BACK: {
        AdapterState.ADAPTED: AdapterState.ORIGINAL,
        AdapterState.ADAPTED_REVALIDATING: AdapterState.ORIGINAL_REVALIDATING,
    },
    Transition.RESET: dict.fromkeys(AdapterState, AdapterState.ORIGINAL_REVALIDATING),
    Transition.END_REVALIDATION: {
        AdapterState.ORIGINAL_REVALIDATING: AdapterState.ORIGINAL,
        AdapterState.ADAPTED_REVALIDATING: AdapterState.ADAPTED,
    },
}


def get_next_state(state: AdapterState, transition: Transition) -> AdapterState:
    """Return the state after `transition`. Raise ValueError if `state` does not allow it."""
    if state not in TRANSITIONS[transition]:
        raise ValueError(f"transition {transition.name} is not allowed in state {state.name}")
    return TRANSITIONS[transition][state]
