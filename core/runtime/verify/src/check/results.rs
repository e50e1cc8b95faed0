//! Compares each rank's symbolic output with the definition of the collective.

use oxccl_abi::{Call, Collective, ReduceOp, Shape};
use oxccl_plan::Layout;

use super::{
    CheckError, Guarantee,
    expr::{Expr, ExprInfo, ExprTable},
    interpreter::Interpreter,
};

pub(super) fn verify(
    interpreter: &mut Interpreter<'_>,
    calls: &[Call<'_>],
    layouts: &[Layout],
    guarantee: Guarantee,
) -> Result<(), CheckError> {
    let size = calls.len();
    let mut expected = None;
    let mut first: Option<Vec<(usize, Expr)>> = None;
    for (rank, call) in calls.iter().enumerate() {
        if call.collective == Collective::BARRIER
            && let Some(absent) = interpreter.entered(rank).first_missing(size)
        {
            return Err(CheckError::EarlyExit { rank, absent });
        }
        // In reproducible mode, the expression to expect. Only a scan's differs from rank to rank.
        let reduced = reduced_ranks(call, rank, size);
        let has_order = guarantee == Guarantee::Reproducible && call.collective.reduces();
        if has_order && reduced > 0 && (rank == 0 || call.collective.is_scan()) {
            expected = pairwise(&mut interpreter.exprs, call, reduced).ok();
        }

        // The ranks whose input each output block comes from. For a reduction, any rank's layout
        // will do.
        let origins = match call.output_shape(rank) {
            Shape::Unused => 0..0,
            Shape::OneBlock => call.root..call.root + 1,
            Shape::BlockPerRank => 0..size,
        };
        let mut changes: Vec<(usize, Expr)> = Vec::new();
        for origin in origins {
            let block = layouts[rank].output_block(origin);
            let source = layouts[origin].input_block(rank);
            let mut element = block.start;
            for run in interpreter.output(rank, block.clone()) {
                let error = |what: String| CheckError::Output { rank, element, what };
                let expr = run.expr.ok_or_else(|| error("is never written".into()))?;
                let info = interpreter.exprs.info(expr);
                match call.collective.reduces() {
                    true => check_reduction(info, call.op, reduced, size),
                    false => check_copy(info, origin),
                }
                .map_err(error)?;
                let roundings = info.roundings;
                if guarantee == Guarantee::RoundedOnce && roundings > 1 && can_round(call) {
                    return Err(error(format!(
                        "is rounded to {} {roundings} times; keep partial results in wide scratch",
                        call.data_type
                    )));
                }
                if expected.is_some_and(|expected| expected != expr) {
                    return Err(error("is not bracketed pairwise and rounded once".into()));
                }
                let index = source.start + element - block.start;
                if run.index != index {
                    return Err(error(format!("holds input element {}, not {index}", run.index)));
                }
                if changes.last().is_none_or(|last| last.1 != expr) {
                    changes.push((element, expr));
                }
                element += run.len;
            }
        }

        // All ranks of an all-reduce must hold the same expression for each element as rank 0.
        if call.collective == Collective::ALL_REDUCE {
            let first = first.get_or_insert_with(|| changes.clone());
            let at = |list: &[(usize, Expr)], i: usize| list.get(i).copied();
            let mut pairs =
                (0..first.len().max(changes.len())).map(|i| [at(first, i), at(&changes, i)]);
            if let Some(pair) = pairs.find(|[a, b]| a != b) {
                let element = pair.iter().flatten().map(|change| change.0).min().unwrap_or(0);
                return Err(CheckError::Diverges { rank, element });
            }
        }
    }
    Ok(())
}

/// How many ranks, from rank 0 up, a reduction must combine in `rank`'s output.
fn reduced_ranks(call: &Call<'_>, rank: usize, size: usize) -> usize {
    match call.collective {
        Collective::SCAN => rank + 1,
        Collective::EXSCAN => rank,
        _ => size,
    }
}

/// Whether storing a partial result in the call's type can change it.
fn can_round(call: &Call<'_>) -> bool {
    call.widens() && !matches!(call.op, ReduceOp::MIN | ReduceOp::MAX)
}

/// The only reduction of the first `ranks` ranks that reproducible mode allows.
fn pairwise(exprs: &mut ExprTable, call: &Call<'_>, ranks: usize) -> Result<Expr, String> {
    let operand = |rank| match (exprs.input(rank), call.op) {
        (input, ReduceOp::SCALED_SUM) => exprs.scaled(input, rank),
        (input, _) => Ok(input),
    };
    let operands = (0..ranks).map(operand).collect::<Result<Vec<_>, _>>()?;
    let mut expr = exprs.combined(&operands)?;
    if call.op == ReduceOp::AVERAGE {
        expr = exprs.divided(expr)?;
    }
    Ok(if call.data_type.is_narrow_float() { exprs.rounded(expr) } else { expr })
}

/// Checks that `info` describes the unmodified input of rank `origin`.
fn check_copy(info: &ExprInfo, origin: usize) -> Result<(), String> {
    let right = info.raw && info.ranks.contains(origin);
    if right { Ok(()) } else { Err(format!("is not from rank {origin}")) }
}

/// Checks that `info` describes the reduction by `op` of the first `reduced` of `size` ranks.
fn check_reduction(
    info: &ExprInfo,
    op: ReduceOp,
    reduced: usize,
    size: usize,
) -> Result<(), String> {
    if let Some(rank) = info.ranks.first_missing(reduced) {
        return Err(format!("lacks rank {rank}'s input"));
    }
    if let Some(rank) = (reduced..size).find(|&rank| info.ranks.contains(rank)) {
        return Err(format!("includes rank {rank}'s input, which is not in its prefix"));
    }
    match op {
        ReduceOp::AVERAGE if !info.divided => Err("is an average that was not divided".into()),
        ReduceOp::SCALED_SUM if !info.scaled => Err("holds an input that was not scaled".into()),
        ReduceOp::ORDERED if info.in_order.is_none() => Err("is not in rank order".into()),
        _ => Ok(()),
    }
}
