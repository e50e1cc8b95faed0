//! What two ranks say to each other about their shared link.

use std::convert::Infallible;

use serde::{Deserialize, Serialize};

use crate::{ConnectLetter, Event, Letters, News, Queue, Tally, decode};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Letter {
    Connect(ConnectLetter),
    /// The sender needs the link's frames taken in, and wants a `Receipt`.
    Drain,
    Receipt(Tally),
    /// The sender has given the link up, for this reason.
    Broken(String),
}

impl Letters for Letter {
    fn is_repeated(&self) -> bool {
        matches!(self, Self::Receipt(_))
    }
}

/// What a rank's shared links share with the thread that brings their news.
#[derive(Default)]
pub struct LinksMailbox(pub(super) Queue<Letter, Infallible>);

impl LinksMailbox {
    /// Leaves `news` for the links.
    pub fn deliver(&self, news: News) {
        self.0.post(match news {
            News::Letter { from, bytes } => {
                decode(&bytes).map_or(Event::Unreadable(from), |it| Event::Letter(from, it))
            }
            News::Gone { rank, death } => Event::Gone(rank, death),
            News::Notice(_) => return,
        });
    }

    /// As [`Queue::wake_with`].
    pub fn wake_with(&self, waker: Box<dyn Fn() + Send + Sync>) {
        self.0.wake_with(waker);
    }
}
