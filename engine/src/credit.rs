//! Bounds the memory that unexpected messages take.
//!
//! A receiver lends its senders credit from one budget, and an eager message spends some. What
//! is lent and what waiting messages hold never exceed the budget together. Counts are totals
//! since the first message, so the two ends cannot drift apart.

use tagweave_common::PeerId;

/// What a waiting message takes beside its payload.
const OVERHEAD: usize = 256;

/// The credit that an eager message of `len` bytes spends.
#[inline]
pub(crate) fn cost(len: usize) -> usize {
    len + OVERHEAD
}

/// A receiver's budget.
pub(crate) struct Pool {
    budget: usize,
    /// Credit that senders have and that no message has arrived for.
    lent: usize,
    held: usize,
    high_water: usize,
    /// What each process of this job starts with, so that first messages need no round trip.
    allowance: usize,
    job: u32,
    accounts: usize,
}

/// The credit between this process and one peer, in both directions.
pub(crate) struct Account {
    may_spend: usize,
    spent: usize,
    granted: usize,
    arrived: usize,
    /// The value of `arrived` at which to think of granting more.
    review_at: usize,
}

impl Pool {
    pub(crate) fn new(budget: usize, job: u32, job_size: u32) -> Self {
        let allowance = budget / 4 / (job_size as usize).max(2);
        Self {
            budget,
            lent: allowance * job_size as usize,
            held: 0,
            high_water: 0,
            allowance,
            job,
            accounts: 0,
        }
    }

    pub(crate) fn open_account(&mut self, peer: PeerId) -> Account {
        self.accounts += 1;
        let start = if peer.job == self.job { self.allowance } else { 0 };
        Account { may_spend: start, spent: 0, granted: start, arrived: 0, review_at: start / 2 }
    }

    pub(crate) fn close_account(&mut self, account: &Account) {
        self.accounts -= 1;
        self.lent = self.lent.saturating_sub(account.outstanding());
    }

    /// Notes an eager message's arrival.
    #[inline(always)]
    pub(crate) fn redeem(&mut self, account: &mut Account, len: usize) {
        // A review comes before the credit is used up.
        let covered = match account.needs_review_after(len) {
            true => cost(len).min(account.outstanding()),
            false => cost(len),
        };
        self.lent = self.lent.saturating_sub(covered);
        account.arrived += cost(len);
    }

    /// Lends what can be spared, and returns the new total if that is worth a frame.
    pub(crate) fn top_up(&mut self, account: &mut Account) -> Option<usize> {
        // Idle senders keep their credit, so half of the budget is never lent.
        let window = self.budget / 2 / self.accounts.max(4);
        let spare = (self.budget / 2).saturating_sub(self.lent).min(self.room());
        let more = window.saturating_sub(account.outstanding()).min(spare);
        let worthwhile = more > window / 8;
        if worthwhile {
            account.granted = account.granted.max(account.arrived) + more;
            self.lent += more;
        }
        account.review_at = account.arrived + account.outstanding() / 2;
        worthwhile.then_some(account.granted)
    }

    /// Whether a message that came without credit can be stored all the same.
    pub(crate) fn has_room_for(&self, len: usize) -> bool {
        cost(len) <= self.room()
    }

    /// Whether waiting messages hold far more than senders were lent.
    #[inline]
    pub(crate) fn is_overdrawn(&self) -> bool {
        self.held / 2 > self.budget
    }

    #[inline]
    pub(crate) fn hold(&mut self, len: usize) {
        self.held += cost(len);
        self.high_water = self.high_water.max(self.held);
    }

    #[inline]
    pub(crate) fn release(&mut self, len: usize) {
        self.held -= cost(len);
    }

    pub(crate) fn budget(&self) -> usize {
        self.budget
    }

    pub(crate) fn high_water(&self) -> usize {
        self.high_water
    }

    fn room(&self) -> usize {
        self.budget.saturating_sub(self.lent + self.held)
    }
}

impl Account {
    /// Whether there is credit for an eager message.
    #[inline]
    pub(crate) fn affords(&self, len: usize) -> bool {
        self.spent + cost(len) <= self.may_spend
    }

    #[inline]
    pub(crate) fn spend(&mut self, len: usize) {
        self.spent += cost(len);
    }

    /// Whether the arrival of an eager message makes it time to [top up](Pool::top_up).
    #[inline(always)]
    pub(crate) fn needs_review_after(&self, len: usize) -> bool {
        self.arrived + cost(len) >= self.review_at
    }

    /// Whether the peer has sent more than this process has granted.
    pub(crate) fn is_overdrawn(&self) -> bool {
        self.arrived > self.granted
    }

    pub(crate) fn receive_grant(&mut self, total: usize) {
        self.may_spend = self.may_spend.max(total);
    }

    #[inline]
    fn outstanding(&self) -> usize {
        self.granted.saturating_sub(self.arrived)
    }
}
