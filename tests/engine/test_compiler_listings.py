"""That benchmarks/listings.py reads each compiler's listing. No test asserts a target."""

import runpy
from collections import defaultdict
from pathlib import Path

import pytest

summary = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "listings.py")["summary"]

LISTINGS = {
    "freedreno": (
        "mov.u32u32 r0.x, 0\nl3:\n(rpt2)mad.f32 r0.x, r1.x, r2.x, r0.x\n"
        "(sy)(nop2) dp4acc.mixed r3.x, r4.x, r5.x, r3.x\nbr !p0.x, #l3\nend",
        7,
        7,
    ),
    "panfrost": (
        "  MOV.i32 r0, 0\n  FMA.f32 r0, r1, r2, r0\n\n  IDPADD.v4s8 r3, r4, r5, r3\n"
        "  BRANCHZ.eq r6, offset:-3\n  NOP.end",
        3,
        5,
    ),
    "radeon": (
        "BB1:\n\tv_dual_fmac_f32 v0, v1, v2 :: v_dual_fmac_f32 v3, v4, v5\n"
        "\ts_add_u32 s0, s0, 1\n\ts_cbranch_scc0 BB1\n",
        1,
        2,
    ),
    "nouveau": (
        "block 1 L4 [0] -> {\n    r0 = ffma.ftz r1 r2 r0 // delay=1\n"
        "         bra !p0 L4 // delay=1\n}",
        2,
        1,
    ),
}


@pytest.mark.parametrize("driver", LISTINGS)
def test_it_counts_the_slots_and_multiply_adds_of_the_hot_loop(driver):
    listing, instructions, multiply_adds = LISTINGS[driver]
    loop = summary(driver, defaultdict(int), listing)["hot_loop"]
    assert loop == {"instructions": instructions, "multiply_adds": multiply_adds}
