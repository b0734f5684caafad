"""What each lowering pass makes of a random program passes the verifier's type rules."""

import pytest
from random_programs import SCALARS, Program
from xdsl.context import Context

import fusec
from fusec.dialects.parsing import parse
from fusec.dialects.verify import verify
from fusec.pipelines import Fuse, LowerToCpu, LowerToCuda, LowerToNumba


@pytest.mark.parametrize("lowering", [LowerToCpu, LowerToCuda, LowerToNumba])
@pytest.mark.parametrize("seed", range(6))
def test_every_pass_leaves_valid_ir(seed, lowering):
    program = Program(seed)
    module = parse(fusec.jit(program.function()).ir(*program.arguments(), *SCALARS.values()))
    for each in (Fuse(target=lowering.target), *lowering().passes()):
        each.apply(Context(), module)
        verify(module)
