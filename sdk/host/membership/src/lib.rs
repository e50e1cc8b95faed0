//! How ranks meet, exchange mail and learn of deaths.
