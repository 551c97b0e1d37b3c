//! The heat equation on ranks that come and go. `make demo-elastic` puts it through its paces.
//!
//! `tagweave run --elastic -n 2 target/release/examples/elastic_heat [STEPS]`. Every member keeps
//! a recent copy of the whole plate, so any one survivor is enough to carry on.

use std::time::Duration;

use tagweave::{Any, Communicator, ElasticSet, Error, Rank, Result, Session, Tag, op};

const SIDE: usize = 128;
/// The steps from one copy of the plate to the next.
const STRIDE: u64 = 20;
/// The rest after each stride, which gives a person time to steer the job.
const REST: Duration = Duration::from_millis(20);

/// Solves, checks and reports.
pub fn main() -> Result<()> {
    let steps = std::env::args().nth(1).map_or(Ok(4000), |text| {
        text.parse().map_err(|_| Error::argument("usage: elastic_heat [STEPS]"))
    })?;
    let mut set = Session::open()?.join("heat")?;
    let (mut plate, mut monitors) = (Plate::new(), Vec::new());
    if set.is_replacement() {
        println!("a replacement has started");
    }
    while !set.is_asked_to_leave() {
        let bubble = set.advance()?;
        monitors.extend(set.take_visitors());
        match solve(&set, &bubble, &mut plate, steps, &mut monitors) {
            Ok(()) if plate.step == steps && bubble.rank() == Rank(0) => return plate.check(),
            Ok(()) if plate.step == steps => return Ok(()),
            Ok(()) | Err(Error::PeerLost { .. } | Error::Revoked) => {}
            Err(error) => return Err(error),
        }
    }
    set.leave();
    Ok(())
}

/// Works in one bubble, until the last step or until the set changes.
fn solve(
    set: &ElasticSet,
    bubble: &Communicator,
    plate: &mut Plate,
    steps: u64,
    monitors: &mut Vec<Communicator>,
) -> Result<()> {
    if bubble.size() > SIDE {
        return Err(Error::argument(format!("the plate has rows for {SIDE} ranks at most")));
    }
    plate.catch_up(bubble)?;
    if bubble.rank() == Rank(0) {
        let version = set.version();
        let [members, joined, left, died] =
            [&version.members, &version.joined, &version.left, &version.died].map(|who| who.size());
        println!(
            "version {}: {members} ranks from step {} ({joined} joined, {left} left, {died} died)",
            version.number, plate.step
        );
    }
    while plate.step < steps && !set.wait_for_change(REST) {
        plate.advance(bubble, STRIDE.min(steps - plate.step))?;
        // A monitor that has left or crashed is simply dropped.
        monitors.retain(|monitor| answer(monitor, plate).is_ok());
    }
    Ok(())
}

/// Tells a monitor how far the job is, if it has asked.
fn answer(monitor: &Communicator, plate: &Plate) -> Result<()> {
    let Some(question) = monitor.try_matched_probe(Any, Any)? else { return Ok(()) };
    let progress = vec![plate.step as f64, plate.cells.iter().sum()];
    monitor.start_send(progress, question.status().source, Tag(0)).map(drop)
}

/// The whole plate as it was after some step. Its rim stays at zero.
struct Plate {
    step: u64,
    cells: Vec<f64>,
}

impl Plate {
    fn new() -> Self {
        let heat = |cell| ((cell / SIDE * 31 + cell % SIDE * 17) % 101) as f64;
        Self { step: 0, cells: (0..SIDE * SIDE).map(heat).collect() }
    }

    /// Gives all members the latest plate that any of them has.
    fn catch_up(&mut self, bubble: &Communicator) -> Result<()> {
        let mut latest = [[self.step, bubble.rank().0.into()]];
        bubble.all_reduce(&mut latest, op::max)?;
        let ([[step, owner]], mut cells) = (latest, self.cells.clone());
        bubble.broadcast(&mut cells, Rank(owner as u32))?;
        *self = Self { step, cells };
        Ok(())
    }

    /// Takes `steps` steps, each member on a strip of rows. After an error the plate is as before.
    fn advance(&mut self, bubble: &Communicator, steps: u64) -> Result<()> {
        let start = |rank: usize| SIDE * rank / bubble.size() * SIDE;
        let share = |rank: Rank| start(rank.index())..start(rank.index() + 1);
        let mut strip = self.cells[share(bubble.rank())].to_vec();
        let (up, down) = (bubble.along(-1), bubble.along(1));
        let (mut above, mut below) = ([0.0; SIDE], [0.0; SIDE]);
        for _ in 0..steps {
            let (first, last) = (&strip[..SIDE], &strip[strip.len() - SIDE..]);
            bubble.send_receive(first, up, Tag(0), &mut below, down, Tag(0))?;
            bubble.send_receive(last, down, Tag(1), &mut above, up, Tag(1))?;
            strip = spread(&above, &strip, &below);
        }
        let counts: Vec<_> = bubble.ranks().map(|rank| share(rank).len()).collect();
        *self =
            Self { step: self.step + steps, cells: bubble.all_gather_varying(&strip, &counts)? };
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let rim = [0.0; SIDE];
        let serial = (0..self.step).fold(Self::new().cells, |cells, _| spread(&rim, &cells, &rim));
        if self.cells != serial {
            return Err(Error::System("the result differs from a serial run".into()));
        }
        println!("after {} steps the result equals a serial run, bit for bit", self.step);
        Ok(())
    }
}

/// One step for a strip of rows: each cell becomes the mean of its four neighbours.
fn spread(above: &[f64], strip: &[f64], below: &[f64]) -> Vec<f64> {
    let cells = [above, strip, below].concat();
    let mean = |at: usize| {
        let left = if at.is_multiple_of(SIDE) { 0.0 } else { cells[at - 1] };
        let right = if (at + 1).is_multiple_of(SIDE) { 0.0 } else { cells[at + 1] };
        (cells[at - SIDE] + cells[at + SIDE] + left + right) / 4.0
    };
    (SIDE..SIDE + strip.len()).map(mean).collect()
}
