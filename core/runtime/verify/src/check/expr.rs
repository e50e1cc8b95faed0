//! The symbols that the checker computes with. Equal expressions get equal ids.

use std::collections::HashMap;

use super::Set;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Expr(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Node {
    Input(usize),
    Scaled(Expr),
    Combined(Expr, Expr),
    Divided(Expr),
    Rounded(Expr),
}

/// What an expression amounts to.
#[derive(Clone, Debug)]
pub(super) struct Meaning {
    pub(super) ranks: Set,
    /// The first and last rank, if the operands are consecutive ranks from left to right.
    pub(super) in_order: Option<(usize, usize)>,
    /// Whether it is one rank's input, untouched.
    pub(super) raw: bool,
    /// Whether every input in it was scaled.
    pub(super) scaled: bool,
    pub(super) divided: bool,
    /// The most times that any one input's share of it has been rounded to a narrow float.
    pub(super) roundings: usize,
    /// Whether the call's type holds it without rounding.
    narrow: bool,
}

#[derive(Debug, Default)]
pub(super) struct Exprs {
    ids: HashMap<Node, Expr>,
    meanings: Vec<Meaning>,
}

impl Exprs {
    pub(super) fn meaning(&self, expr: Expr) -> &Meaning {
        &self.meanings[expr.0]
    }

    pub(super) fn input(&mut self, rank: usize) -> Expr {
        let meaning = Meaning {
            ranks: Set::of(rank),
            in_order: Some((rank, rank)),
            raw: true,
            scaled: false,
            divided: false,
            roundings: 0,
            narrow: true,
        };
        self.intern(Node::Input(rank), meaning)
    }

    pub(super) fn scaled(&mut self, expr: Expr, rank: usize) -> Result<Expr, String> {
        if expr != self.input(rank) {
            return Err("scales something other than its own rank's input".into());
        }
        let meaning = Meaning { raw: false, scaled: true, ..self.meaning(expr).clone() };
        Ok(self.intern(Node::Scaled(expr), meaning))
    }

    pub(super) fn divided(&mut self, expr: Expr) -> Result<Expr, String> {
        let meaning = self.meaning(expr).clone();
        if meaning.divided {
            return Err("divides an average twice".into());
        }
        let meaning = Meaning { raw: false, divided: true, narrow: false, ..meaning };
        Ok(self.intern(Node::Divided(expr), meaning))
    }

    pub(super) fn rounded(&mut self, expr: Expr) -> Expr {
        match self.meaning(expr) {
            Meaning { narrow: true, .. } => expr,
            meaning => {
                let roundings = meaning.roundings + 1;
                let meaning = Meaning { narrow: true, roundings, ..meaning.clone() };
                self.intern(Node::Rounded(expr), meaning)
            }
        }
    }

    /// `operands`, combined pairwise.
    pub(super) fn combined(&mut self, operands: &[Expr]) -> Result<Expr, String> {
        if let [only] = operands {
            return Ok(*only);
        }
        let (left, right) = operands.split_at(operands.len().next_power_of_two() / 2);
        let (left, right) = (self.combined(left)?, self.combined(right)?);
        if let Some(&known) = self.ids.get(&Node::Combined(left, right)) {
            return Ok(known);
        }
        let (a, b) = (self.meaning(left), self.meaning(right));
        if let Some(rank) = a.ranks.first_common(&b.ranks) {
            return Err(format!("takes in rank {rank}'s input twice"));
        }
        if a.divided || b.divided {
            return Err("reduces an average that was already divided".into());
        }
        let mut ranks = a.ranks.clone();
        ranks.extend(&b.ranks);
        let joined = a.in_order.zip(b.in_order).filter(|(a, b)| a.1 + 1 == b.0);
        let meaning = Meaning {
            ranks,
            in_order: joined.map(|(a, b)| (a.0, b.1)),
            raw: false,
            scaled: a.scaled && b.scaled,
            divided: false,
            roundings: a.roundings.max(b.roundings),
            narrow: false,
        };
        Ok(self.intern(Node::Combined(left, right), meaning))
    }

    fn intern(&mut self, node: Node, meaning: Meaning) -> Expr {
        *self.ids.entry(node).or_insert_with(|| {
            self.meanings.push(meaning);
            Expr(self.meanings.len() - 1)
        })
    }
}
