//! The symbolic expressions that the checker computes with. Equal expressions get equal ids.

use std::collections::HashMap;

use super::BitSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Expr(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum ExprNode {
    Input(usize),
    Scaled(Expr),
    Combined(Expr, Expr),
    Divided(Expr),
    Rounded(Expr),
}

/// The properties of an expression that the checker tests.
#[derive(Clone, Debug)]
pub(super) struct ExprInfo {
    pub(super) ranks: BitSet,
    /// The first and last rank, if the operands are consecutive ranks from left to right.
    pub(super) in_order: Option<(usize, usize)>,
    /// Whether the expression is one rank's unmodified input.
    pub(super) raw: bool,
    /// Whether every input in the expression was scaled.
    pub(super) scaled: bool,
    pub(super) divided: bool,
    /// The most times that any input's contribution has been rounded to a narrow float.
    pub(super) roundings: usize,
    /// Whether the call's type holds the value without rounding.
    narrow: bool,
}

#[derive(Debug, Default)]
pub(super) struct ExprTable {
    ids: HashMap<ExprNode, Expr>,
    infos: Vec<ExprInfo>,
}

impl ExprTable {
    pub(super) fn info(&self, expr: Expr) -> &ExprInfo {
        &self.infos[expr.0]
    }

    pub(super) fn input(&mut self, rank: usize) -> Expr {
        let info = ExprInfo {
            ranks: BitSet::of(rank),
            in_order: Some((rank, rank)),
            raw: true,
            scaled: false,
            divided: false,
            roundings: 0,
            narrow: true,
        };
        self.intern(ExprNode::Input(rank), info)
    }

    pub(super) fn scaled(&mut self, expr: Expr, rank: usize) -> Result<Expr, String> {
        if expr != self.input(rank) {
            return Err("scales something other than its own rank's input".into());
        }
        let info = ExprInfo { raw: false, scaled: true, ..self.info(expr).clone() };
        Ok(self.intern(ExprNode::Scaled(expr), info))
    }

    pub(super) fn divided(&mut self, expr: Expr) -> Result<Expr, String> {
        let info = self.info(expr).clone();
        if info.divided {
            return Err("divides an average twice".into());
        }
        let info = ExprInfo { raw: false, divided: true, narrow: false, ..info };
        Ok(self.intern(ExprNode::Divided(expr), info))
    }

    pub(super) fn rounded(&mut self, expr: Expr) -> Expr {
        match self.info(expr) {
            ExprInfo { narrow: true, .. } => expr,
            info => {
                let roundings = info.roundings + 1;
                let info = ExprInfo { narrow: true, roundings, ..info.clone() };
                self.intern(ExprNode::Rounded(expr), info)
            }
        }
    }

    /// Combines `operands` pairwise, as the reduction kernels do.
    pub(super) fn combined(&mut self, operands: &[Expr]) -> Result<Expr, String> {
        if let [only] = operands {
            return Ok(*only);
        }
        let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
        let left = self.combined(left)?;
        let right = self.combined(right)?;
        if let Some(&known) = self.ids.get(&ExprNode::Combined(left, right)) {
            return Ok(known);
        }
        let a = self.info(left);
        let b = self.info(right);
        if let Some(rank) = a.ranks.first_common(&b.ranks) {
            return Err(format!("includes rank {rank}'s input twice"));
        }
        if a.divided || b.divided {
            return Err("reduces an average that was already divided".into());
        }
        let mut ranks = a.ranks.clone();
        ranks.extend(&b.ranks);
        let joined = a.in_order.zip(b.in_order).filter(|(a, b)| a.1 + 1 == b.0);
        let info = ExprInfo {
            ranks,
            in_order: joined.map(|(a, b)| (a.0, b.1)),
            raw: false,
            scaled: a.scaled && b.scaled,
            divided: false,
            roundings: a.roundings.max(b.roundings),
            narrow: false,
        };
        Ok(self.intern(ExprNode::Combined(left, right), info))
    }

    fn intern(&mut self, node: ExprNode, info: ExprInfo) -> Expr {
        *self.ids.entry(node).or_insert_with(|| {
            self.infos.push(info);
            Expr(self.infos.len() - 1)
        })
    }
}
