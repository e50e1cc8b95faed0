//! Compares what the plans left in each output with what the collective promises.

use oxccl_abi::{Call, Collective, ReduceOp, Shape};
use oxccl_plan::Layout;

use super::{
    Bits, Flaw,
    expr::{Expr, Exprs, Meaning},
    machine::Machine,
};

pub(super) fn verify(
    machine: &mut Machine<'_>,
    calls: &[Call<'_>],
    layouts: &[Layout],
    bits: Bits,
) -> Result<(), Flaw> {
    let size = calls.len();
    let reduction =
        calls.first().filter(|call| bits == Bits::Reproducible && call.collective.reduces());
    let promised = reduction.and_then(|call| pairwise(&mut machine.exprs, call, size).ok());
    let mut first: Option<Vec<(usize, Expr)>> = None;
    for (rank, call) in calls.iter().enumerate() {
        if call.collective == Collective::BARRIER
            && let Some(absent) = machine.heard(rank).first_missing(size)
        {
            return Err(Flaw::EarlyExit { rank, absent });
        }
        // Whose input each block of the output comes from; a reduction takes any rank's layout.
        let origins = match call.output_shape(rank) {
            Shape::Unused => 0..0,
            Shape::OneBlock => call.root..call.root + 1,
            Shape::BlockPerRank => 0..size,
        };
        let mut changes: Vec<(usize, Expr)> = Vec::new();
        for origin in origins {
            let (block, source) =
                (layouts[rank].output_block(origin), layouts[origin].input_block(rank));
            let mut element = block.start;
            for run in machine.output(rank, block.clone()) {
                let flaw = |what: String| Flaw::Output { rank, element, what };
                let expr = run.expr.ok_or_else(|| flaw("is never written".into()))?;
                judge(machine.exprs.meaning(expr), call, origin, size).map_err(flaw)?;
                let roundings = machine.exprs.meaning(expr).roundings;
                if bits == Bits::RoundedOnce && roundings > 1 && can_round(call) {
                    return Err(flaw(format!(
                        "is rounded to {} {roundings} times; keep partial results in wide scratch",
                        call.data_type
                    )));
                }
                if promised.is_some_and(|promised| promised != expr) {
                    return Err(flaw("is not bracketed pairwise and rounded once".into()));
                }
                let index = source.start + element - block.start;
                if run.index != index {
                    return Err(flaw(format!("holds input element {}, not {index}", run.index)));
                }
                if changes.last().is_none_or(|last| last.1 != expr) {
                    changes.push((element, expr));
                }
                element += run.len;
            }
        }
        if call.collective == Collective::ALL_REDUCE {
            let first = first.get_or_insert_with(|| changes.clone());
            let at = |list: &[(usize, Expr)], i: usize| list.get(i).copied();
            let mut pairs =
                (0..first.len().max(changes.len())).map(|i| [at(first, i), at(&changes, i)]);
            if let Some(pair) = pairs.find(|[a, b]| a != b) {
                let element = pair.iter().flatten().map(|change| change.0).min().unwrap_or(0);
                return Err(Flaw::Diverges { rank, element });
            }
        }
    }
    Ok(())
}

/// Whether storing a partial result in the call's type can change it.
fn can_round(call: &Call<'_>) -> bool {
    call.widens() && !matches!(call.op, ReduceOp::MIN | ReduceOp::MAX)
}

/// The one expression that reproducible mode allows.
fn pairwise(exprs: &mut Exprs, call: &Call<'_>, size: usize) -> Result<Expr, String> {
    let operand = |rank| match (exprs.input(rank), call.op) {
        (input, ReduceOp::SCALED_SUM) => exprs.scaled(input, rank),
        (input, _) => Ok(input),
    };
    let operands = (0..size).map(operand).collect::<Result<Vec<_>, _>>()?;
    let mut expr = exprs.combined(&operands)?;
    if call.op == ReduceOp::AVERAGE {
        expr = exprs.divided(expr)?;
    }
    Ok(if call.data_type.is_narrow_float() { exprs.rounded(expr) } else { expr })
}

/// Whether `meaning` is what `call` should leave in a block that comes from `origin`.
fn judge(meaning: &Meaning, call: &Call<'_>, origin: usize, size: usize) -> Result<(), String> {
    if !call.collective.reduces() {
        let right = meaning.raw && meaning.ranks.contains(origin);
        return if right { Ok(()) } else { Err(format!("is not from rank {origin}")) };
    }
    if let Some(rank) = meaning.ranks.first_missing(size) {
        return Err(format!("lacks rank {rank}'s input"));
    }
    match call.op {
        ReduceOp::AVERAGE if !meaning.divided => Err("is an average that was not divided".into()),
        ReduceOp::SCALED_SUM if !meaning.scaled => Err("holds an input that was not scaled".into()),
        ReduceOp::ORDERED if meaning.in_order.is_none() => Err("is not in rank order".into()),
        _ => Ok(()),
    }
}
