"""A runner with no JAX, an oracle for it, and a rig that drives the real loop on the two.

The runner's pool holds one token in each slot. A next token is a hash of everything read back through the plan's page
table and of the row's options and edits, so a wrong page, position or option changes the answer. The oracle computes
the same hash from the caller's own prompt and parameters, with no pages and no plan.

Window pages and recurrent states hold whole contexts. If those that a token reads are not its own, the hash is of what
they hold instead. A rig also fills whatever has been freed with garbage.

An image token's slot holds a number from its features, which the oracle works out from the crop.
"""

import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np

from jax_engine.core.images import Crop, Image, ImageLimits
from jax_engine.core.limits import Limits, smallest_groups
from jax_engine.core.loop import EngineLoop
from jax_engine.core.plan import StepResult, pack_bits
from jax_engine.core.request.sampling import SamplingParams
from jax_engine.core.request.validator import RequestValidator
from jax_engine.core.speculation.draft_model import ModelDrafter
from jax_engine.core.speculation.ngram import NgramDrafter
from jax_engine.core.updates import ChoiceCollector

VOCAB, EOS, PAGE, TOP = 40, 39, 4, 3
POISON = -1
IMAGE = 38  # the image token
IMAGES = ImageLimits(IMAGE, most_tokens=64, width=3)
WINDOW = 6
GROUPS = ["full", "window", "recurrent", "window and recurrent"]  # what a model has; each has the full group too
OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


def digest(*values):
    return zlib.crc32(repr(values).encode())


def logprob(context, token):
    return -(digest(context, token) % 1024) / 64


def pick(context, options, seed, choice, allowed, penalised, biases):
    return allowed[
        digest(context, [float(np.float32(x)) for x in options], seed, choice, penalised, biases) % len(allowed)
    ]


def image(name, *grids):
    """An image with a crop for each (rows, columns)."""
    pixels = np.zeros((1, 1, 3), np.uint8)
    return Image(tuple(Crop(f"{name} {at} {grid}".encode(), *grid, pixels) for at, grid in enumerate(grids)), "")


def features_of(crop):
    """Each token's number, its index in the crop, and the crop's tokens."""
    rows = [(VOCAB + digest(crop.digest, index) % 2**20, index, crop.tokens) for index in range(crop.tokens)]
    return np.array(rows, np.float32)


def with_features(prompt, images):
    """The prompt as the runner's pool holds it."""
    numbers = (int(row[0]) for image in images for crop in image.crops for row in features_of(crop))
    return [next(numbers) if token == IMAGE and images else token for token in prompt]


class FakeEncoder:
    """An `EncodeCrop` that takes a slice for each token. It fails on a crop whose name starts with "broken"."""

    def __init__(self, cost=2):
        self.cost = cost  # of a slice
        self.slices = []  # each one's crop
        self.in_progress = []

    def __call__(self, crop):
        self.in_progress.append(crop)
        try:
            for _ in range(crop.tokens):
                self.slices.append(crop)
                yield self.cost
        finally:
            self.in_progress.remove(crop)
        if crop.digest.startswith(b"broken"):
            raise MemoryError("no room for the crop")
        return features_of(crop)


class FakeRunner:
    """A `Launch`. `seconds` gives a step's time from its tokens, and `is_wrong_after` makes it a poor draft model."""

    def __init__(self, limits, seconds=lambda tokens: 1.0, is_wrong_after=lambda context: False):
        self.limits = limits
        self.seconds = seconds
        self.is_wrong_after = is_wrong_after
        self.pool = np.full((limits.pages + 1, PAGE), POISON)
        self.window_pool = {}  # by page, and then by offset, the context that ends there
        self.states = {}  # by slot, the context that it has seen
        self.carry = {}
        self.plans = []
        self.calls = []  # ("launch", "sample" or "read", the step's number)
        self.spoil = None  # ("finite" or "valid", which of the next step's tokens or rows)
        self.spoiled = None  # the context that it struck

    def __call__(self, plan):
        assert 0 < len(plan.tokens) <= self.limits.max_num_batched_tokens
        assert len(plan.page_counts) <= self.limits.max_num_seqs
        assert plan.pages.min() >= 1 and plan.positions.max() < self.limits.max_model_len
        assert plan.page_counts.max() <= self.limits.pages_per_sequence
        number = len(self.plans)
        assert not number or ("sample", number - 1) in self.calls[-2:]
        self.plans.append(plan)
        self.calls.append(("launch", number))
        owners = np.repeat(np.arange(len(plan.page_counts)), np.diff(plan.starts))
        tables = np.split(plan.pages, np.cumsum(plan.page_counts)[:-1])
        slots = [(tables[owner][at // PAGE], at % PAGE) for owner, at in zip(owners, plan.positions, strict=True)]
        assert len(set(slots)) == len(set(zip(slots, plan.tokens, strict=True))), "two tokens share a slot"
        carried = {start: self.carry[slot] for start, slot in zip(plan.starts, plan.carry_slots, strict=False) if slot}
        replaced = carried | self._image_numbers(plan, owners)
        for index, slot in enumerate(slots):
            self.pool[slot] = replaced.get(index, plan.tokens[index])

        def context(index):
            return self.pool[tables[owners[index]]].ravel()[: plan.positions[index] + 1].tolist()

        strays = [[] for _ in slots]  # for each token, what it read that was not its own
        assert len(plan.window_pages) == len(plan.pages) * bool(self.limits.window)
        assert len(plan.state_reads) == len(tables) * bool(self.limits.state_slots)
        assert len(plan.state_writes) == len(slots) * bool(self.limits.state_slots)
        if self.limits.window:
            self._attend_to_windows(plan, owners, context, strays)
        if self.limits.state_slots:
            self._recur(plan, context, strays)

        finite = np.ones(len(tables), bool)
        valid = np.ones(len(plan.rows.tokens), bool)
        flag, which = self.spoil or (None, 0)
        self.spoil = self.spoiled = None
        if flag == "finite":
            self.spoiled = context(which % len(slots))
            finite[owners[which % len(slots)]] = False
            self.pool[slots[which % len(slots)]] = POISON
            if self.limits.state_slots:
                later = plan.state_writes[which % len(slots) : plan.starts[owners[which % len(slots)] + 1]]
                self.states.update(dict.fromkeys(later.tolist(), (POISON,)))
        elif flag == "valid" and len(valid):
            self.spoiled = context(plan.rows.tokens[which % len(valid)])
            valid[which % len(valid)] = False
        contexts = [[*context(index)[:-1], *(strays[index][:1] or context(index)[-1:])] for index in plan.rows.tokens]
        tokens = []

        def sample(edits):
            self.calls.append(("sample", number))
            tokens.extend(self._token(plan.rows.options[row], edits, row, seen) for row, seen in enumerate(contexts))
            valid[[row for row, mask in edits.allowed.items() if not mask.any()]] = False
            self.carry = {owners[index] + 1: token for index, token in zip(plan.rows.tokens, tokens, strict=True)}

        def read():
            self.calls.append(("read", number))
            wanted = plan.rows.options["wants_logprobs"]
            logprobs = np.array([logprob(*pair) for pair in zip(contexts, tokens, strict=True)]) * wanted
            top_ids = np.tile(np.arange(TOP), (len(tokens), 1))
            top = np.array([[logprob(seen, id) for id in range(TOP)] for seen in contexts])
            ranks = np.ones(len(tokens), int)
            seconds = self.seconds(len(plan.tokens))
            return StepResult(finite, np.array(tokens), valid, logprobs, ranks, top_ids, top, seconds)

        return SimpleNamespace(sample=sample, read=read)

    def _image_numbers(self, plan, owners):
        features = dict(zip(plan.image_tokens.tolist(), plan.features.astype(int).tolist(), strict=True))
        assert all(plan.tokens[index] == IMAGE for index in features)
        if self.limits.keeps_crops_whole:
            horizons = plan.positions.copy()
            for index, (_, offset, length) in features.items():
                first, last = index - offset, index - offset + length - 1
                assert first in features and last in features and owners[first] == owners[last], "a crop is cut"
                horizons[index] = plan.positions[last]
            assert plan.horizons.tolist() in ([] if not features else None, horizons.tolist())
        return {index: number for index, (number, _, _) in features.items()}

    def _attend_to_windows(self, plan, owners, context, strays):
        assert plan.window_pages.min() >= 0 and plan.window_pages.max() <= self.limits.window_pages
        tables = [table.tolist() for table in np.split(plan.window_pages, np.cumsum(plan.page_counts)[:-1])]
        positions = plan.positions.tolist()
        written = [(tables[owner][at // PAGE], at % PAGE) for owner, at in zip(owners, positions, strict=True)]
        assert len(set(written)) == len(written) and all(page for page, _ in written)
        for index, (page, offset) in enumerate(written):
            self.window_pool.setdefault(page, {})[offset] = context(index)
        for index, position in enumerate(positions):
            own = context(index)
            # Several layers carry what an earlier token read on to the later ones.
            strays[index] += strays[index - 1] if index and owners[index - 1] == owners[index] else []
            for at in range(max(position - self.limits.window + 1, 0), position + 1):
                found = self.window_pool.get(tables[owners[index]][at // PAGE], {}).get(at % PAGE)
                if found != own[: at + 1]:
                    strays[index].append(digest(found))

    def _recur(self, plan, context, strays):
        reads = plan.state_reads.tolist()
        writes = plan.state_writes.tolist()
        written = [slot for slot in writes if slot]
        assert all(0 <= slot <= self.limits.state_slots for slot in reads + writes)
        assert len(set(written)) == len(written), "a slot is written twice"
        for read, start, end in zip(reads, plan.starts, plan.starts[1:], strict=False):
            if read in written:
                assert reads.count(read) == 1 and read in writes[start:end], "a slot that is read has another writer"
            state = self.states.get(read, (POISON,)) if read else ()
            for index in range(start, end):
                *before, token = context(index)
                if state != tuple(before):
                    strays[index].append(digest(state))
                state = (*state, token)
                self.states[writes[index]] = state

    def _token(self, options, edits, row, context):
        assert options["position"] == len(context)
        if options["is_given"]:
            return int(options["given_token"])
        bits = edits.allowed.get(row, self.limits.token_bits)
        allowed = [id for id in range(min(VOCAB, 32 * len(bits))) if bits[id // 32] >> id % 32 & 1] or [0]
        length = options["history_length"]
        penalised = (context[:length], int(options["prompt_length"])) if length else None
        biases = edits.bias_ids.get(row, []), edits.bias_values.get(row, [])
        biased = {int(id): float(value) for id, value in list(zip(*biases, strict=True))[: options["bias_count"]]}
        seed = int(options["seed_high"]) << 32 | int(options["seed_low"])
        seed += self.is_wrong_after(context)
        values = [options[name] for name in OPTIONS]
        return pick(context, values, seed, int(options["choice"]), allowed, penalised, biased)


class Steps:
    """A constraint with a state: positions that are not multiples of 4 are forced to one more than the token before."""

    def __init__(self):
        self.seen = []

    @staticmethod
    def after(context):
        return [(context[-1] + 1) % EOS] if len(context) % 4 else range(VOCAB)

    def allowed(self, tokens, position):
        self.seen += tokens[len(self.seen) : position]
        return pack_bits(self.after(self.seen[:position]), VOCAB)

    def forced(self, tokens):
        return [(tokens[-1] + 1 + ahead) % EOS for ahead in range(-len(tokens) % 4)]

    def rewind(self, length):
        del self.seen[length:]


class SlowSteps(Steps):
    """The same, as a constraint whose masks are computed on another thread."""

    own_bytes = 0

    def __init__(self):
        super().__init__()
        self.shared = Steps()

    def memory(self):
        return self.own_bytes, 0

    def release(self):
        self.seen = []


def solo(prompt, params, choice, max_model_len, constraint=None):
    """The oracle: the tokens and the finish reason of one choice, if it ran alone."""
    ending_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else [EOS])}
    options = [getattr(params, name) for name in OPTIONS]
    biases = {id: float(value) for id, value in (params.logit_bias or {}).items()}
    answer = []
    while len(answer) != params.max_tokens and len(prompt) + len(answer) < max_model_len:
        context = [*prompt, *answer]
        banned = ending_ids if len(answer) < params.min_tokens else set()
        allowed = sorted(set(params.allowed_token_ids or range(VOCAB)) - banned)
        allowed = [id for id in allowed if not constraint or id in constraint.after(context)]
        penalised = (context, len(prompt)) if options[-3:] != [1, 0, 0] else None
        answer.append(pick(context, options, (params.seed or 0) % 2**64, choice, allowed, penalised, biases))
        if answer[-1] in ending_ids:
            return answer, "stop"
    return answer, "length"


def logprobs_of(tokens, first, alternatives):
    return [
        (
            tokens[at],
            logprob(tokens[:at], tokens[at]),
            1,
            tuple((id, logprob(tokens[:at], id)) for id in range(alternatives)),
        )
        for at in range(first, len(tokens))
    ]


class NumberDetokenizer:
    events = ()
    reasoning_tokens = 0

    def __init__(self, prompt, sampling):
        pass

    def push(self, token, may_stop):
        return f"{token} ", None

    def flush(self):
        return ""


def numbers(start, length):
    """A prompt that shares no page with one from another start."""
    return [(start + 3 * at) % EOS for at in range(length)]


class Rig:
    """The real `EngineLoop` on a `FakeRunner`. It records every request and update, for `finish` to check."""

    def __init__(
        self,
        pages=32,
        seqs=8,
        budget=64,
        length=None,
        scope="key",
        detokenizer=NumberDetokenizer,
        groups="full",
        spare=None,
        window=WINDOW,
        model=None,
        **options,
    ):
        """`groups` is one of `GROUPS`. By default its pools are never short before the full group's is.

        `spare` makes them that much larger than their least sizes instead, and `window` replaces `WINDOW`. `model` has
        other fields of `Limits`.
        """
        bits = pack_bits(range(VOCAB), VOCAB)
        self.limits = Limits(VOCAB, bits, length or pages * PAGE, seqs, budget, TOP, PAGE, pages, **model or {})
        least = smallest_groups(self.limits.max_model_len, window, PAGE, budget, options.get("overlap", False))
        if "window" in groups:
            window_pages = pages if spare is None else least.window_pages + spare
            self.limits = replace(self.limits, window=window, window_pages=window_pages)
        if "recurrent" in groups:
            self.limits = replace(self.limits, state_slots=least.state_slots + (8 * seqs if spare is None else spare))
        self.validator = RequestValidator(self.limits, frozenset([EOS]), scope, detokenizer, compiler=None)
        self.runner = FakeRunner(self.limits)
        self.encoder = FakeEncoder()
        self._options = options
        self.drafting(None)
        self.submitted = {}  # (prompt, params), by request
        self.constraints = {}
        self.updates = defaultdict(list)
        self.ended = []  # (request, choice), in order
        self._ids = count()

    def draft_model(self, max_drafts=3, length=None, seconds=lambda tokens: 0.01, **options):
        """Starts again with a draft model, which is right unless `is_wrong_after` says otherwise."""
        limits = replace(self.limits, max_model_len=length or self.limits.max_model_len)
        limits = replace(limits, window=0, window_pages=0, state_slots=0, images=None)
        self.draft_runner = FakeRunner(limits, seconds, **options)
        return self.drafting(partial(ModelDrafter, max_drafts, limits, self.draft_runner))

    def ngrams(self, max_drafts=3):
        return self.drafting(lambda _: NgramDrafter(max_drafts, range(1, 4)))

    def drafting(self, drafter):
        self.loop = EngineLoop(self.limits, self.runner, drafter=drafter, encode=self.encoder, **self._options)
        self.scheduler = self.loop.scheduler
        self.cache = self.loop.cache
        return self

    def request(self, prompt, tenant="", cache_salt=None, priority=0, adapter=None, images=(), **options):
        params = SamplingParams(**{"ignore_eos": True, "max_tokens": 6, **options})
        caller = {"tenant": tenant, "cache_salt": cache_salt, "priority": priority}
        request = self.validator.request(prompt, params, spare_seed=0, adapter=adapter, images=images, **caller)
        return request, params

    def add(self, prompt, constraint=None, is_streamed=False, **options):
        request, params = self.request(prompt, **options)
        request = replace(request, constraints=(constraint,) if constraint else ())
        id = next(self._ids)
        self.constraints[id] = constraint
        self.submitted[id] = with_features(prompt, options.get("images", ())), params
        self.loop.add(id, request, is_streamed)
        self._collect()
        return id

    def abort(self, id):
        self.loop.end(id, "abort")
        self._collect()

    def step(self, times=1):
        for _ in range(times):
            self.loop.step()
            self._collect()
            for group in self.cache.groups[1:]:
                contents = self.runner.window_pool if group.name == "window" else self.runner.states
                for page in group.pool._free:
                    contents.pop(page, None)

    def _collect(self):
        for update in self.loop.take_updates():
            key = update.request_id, update.choice
            assert key not in self.ended, "an update came after the final one"
            self.updates[update.request_id].append(update)
            if update.finish_reason:
                self.ended.append(key)

    def answers(self, id):
        return ChoiceCollector.join(self.updates[id])

    def reasons(self, id):
        return [answer.finish_reason for answer in self.answers(id)]

    def cached(self, prompt, **options):
        """Serves a request, and returns how many of its tokens came from the cache."""
        id = self.add(prompt, **options)
        self.finish(cut_short=set(self.submitted) - {id})
        return self.answers(id)[0].cached_tokens

    @property
    def computed(self):
        return sum(len(plan.tokens) for plan in self.runner.plans)

    def finish(self, cut_short=()):
        """Runs to the end. Every answer must be its solo answer, or a beginning of it, and every page must be back."""
        for _ in range(2000):
            if self.loop.has_work:
                self.step()
        assert not self.loop.groups and not self.scheduler.running and not self.scheduler.waiting
        assert self.cache.usage == 0
        for id, (prompt, params) in self.submitted.items():
            assert sorted(choice for ended, choice in self.ended if ended == id) == list(range(params.n))
            for answer in self.answers(id):
                tokens, reason = solo(prompt, params, answer.choice, self.limits.max_model_len, self.constraints[id])
                if id in cut_short and answer.finish_reason in ("abort", "error"):
                    tokens, reason = tokens[: len(answer.token_ids)], answer.finish_reason
                assert (answer.token_ids, answer.finish_reason) == (tokens, reason), "it is not the solo answer"
                if params.logprobs is not None:
                    assert answer.logprobs == logprobs_of(prompt + tokens, len(prompt), params.logprobs)
                if params.prompt_logprobs is not None and tokens:
                    assert list(answer.prompt_logprobs) == logprobs_of(prompt, 1, params.prompt_logprobs)
