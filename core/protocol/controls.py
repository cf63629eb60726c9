"""The actions of a `Control`: resetting caches, pausing, sleeping and changing the weights."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct
from msgspec.structs import replace

FIRST_VERSION = "0"  # of the weights that an engine starts with
MAX_UPDATES = 1 << 16  # of which each still has a tensor that no later one has
UPDATE_FOLDER_PREFIX = "tercet-weights-"  # of the folders that a frontend writes

# What becomes of the requests that are open: they end at once, run to their end, or stand still.
PauseMode = Literal["abort", "wait", "keep"]
SleepLevel = Literal[0, 1, 2]
SleepTag = Literal["weights", "kv_cache", "scheduling"]
Label = Annotated[str, Meta(min_length=1, max_length=256)]


class WeightFile(Struct, frozen=True, forbid_unknown_fields=True):
    """A safetensors file, or the config.json beside it. Workers refuse one that is no longer as described."""

    path: Annotated[str, Meta(max_length=4096)]
    size: int
    modified_ns: int


class WeightVersion(Struct, frozen=True, forbid_unknown_fields=True):
    """The checkpoint's tensors, with those of each update in turn in their place."""

    name: Label  # for results
    digest: Label  # never the same for other weights, as it names offloaded KV
    updates: Annotated[
        list[Annotated[list[WeightFile], Meta(min_length=1)]], Meta(min_length=1, max_length=MAX_UPDATES)
    ]


class BaseAction(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class ResetPrefixCache(BaseAction, tag="reset_prefix_cache"):
    """Forget the cached KV, recurrent states and image embeddings."""

    reset_running_requests: bool = False  # they compute their KV again; otherwise they keep what they hold
    reset_external: bool = True  # delete what is offloaded too


class Pause(BaseAction, tag="pause"):
    """Run no step until `Unpause`. New requests wait."""

    mode: PauseMode = "abort"
    clear_cache: bool = True


class Unpause(BaseAction, tag="resume"):
    pass


class Sleep(BaseAction, tag="sleep"):
    """Run no step until `WakeUp`. Level 1 drops the KV and moves the weights to the host, and 2 drops both."""

    level: SleepLevel = 1
    mode: PauseMode = "abort"


class WakeUp(BaseAction, tag="wake_up"):
    tags: list[SleepTag] | None = None  # None means all


class CheckWeights(BaseAction, tag="check_weights"):
    """Fails if `LoadWeights` would, and changes nothing."""

    weights: WeightVersion


class LoadWeights(BaseAction, tag="load_weights"):
    weights: WeightVersion
    mode: PauseMode = "wait"


ControlAction = ResetPrefixCache | Pause | Unpause | Sleep | WakeUp | CheckWeights | LoadWeights


class Activity(Struct, frozen=True, omit_defaults=True):
    """Whether an engine is paused, and what of it sleeps. The two are independent."""

    is_paused: bool = False
    asleep: frozenset[SleepTag] = frozenset()
    level: SleepLevel = 0

    @property
    def is_sleeping(self) -> bool:
        return bool(self.asleep)

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or self.is_sleeping

    @property
    def gave_up_memory(self) -> bool:
        return bool(self.asleep - {"scheduling"})

    def after(self, action: ControlAction) -> "Activity":
        match action:
            case Pause():
                return replace(self, is_paused=True)
            case Unpause():
                return replace(self, is_paused=False)
            case Sleep(level=0):
                return replace(self, asleep=self.asleep | {"scheduling"})
            case Sleep(level):
                return replace(self, asleep=frozenset(get_args(SleepTag)), level=max(level, self.level))
            case WakeUp(tags) if tags and self.asleep - {*tags, "scheduling"}:
                return replace(self, asleep=self.asleep - set(tags))
            case WakeUp():
                return Activity(self.is_paused)
        return self

    def actions_from(self, other: "Activity") -> list[ControlAction]:
        """Those that bring a core from the other state to this one."""
        actions: list[ControlAction] = []
        if other == self:
            return actions
        if other.is_stopped:
            actions += [WakeUp(), Unpause()]
        if self.is_paused:
            actions.append(Pause("keep", clear_cache=False))
        if self.is_sleeping:
            actions.append(Sleep(self.level, "keep"))
        awake = [tag for tag in get_args(SleepTag) if tag not in self.asleep]
        if self.gave_up_memory and awake:
            actions.append(WakeUp(awake))
        return actions
