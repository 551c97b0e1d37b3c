//! Heat spreading through a square plate, cut into a grid of blocks that trade their edges.
//!
//! `tagweave run -n 4 target/release/examples/heat [SIDE [STEPS]]`. The result must equal that of
//! a serial run to the last bit.

use std::ops::Range;
use std::time::Instant;

use tagweave::{CidExchange, Communicator, Error, Rank, Result, Session, Strided, Tag, op};

/// A message's tag is the way that it travels.
const UP: Tag = Tag(0);
const DOWN: Tag = Tag(1);
const LEFT: Tag = Tag(2);
const RIGHT: Tag = Tag(3);

/// Solves, checks and reports.
pub fn main() -> Result<()> {
    let (side, steps) = (argument(1, 512)?, argument(2, 500)?);
    let session = Session::open()?;

    // Ranks that have been busy with other things hold different CIDs for one communicator.
    let (rank, alone) = (session.group("mpi://WORLD")?.rank(), session.group("mpi://SELF")?);
    let others = (0..rank.unwrap_or_default().0).map(|_| session.create_from_group(&alone, "own"));
    let _others = others.collect::<Result<Vec<_>>>()?;
    let world = session.world()?;

    let grid = Grid::new(side, world.size())?;
    let (mut block, neighbours) = (grid.block(world.rank()), grid.neighbours(world.rank()));
    world.barrier()?;
    let start = Instant::now();
    for _ in 0..steps {
        block.trade_edges(&world, neighbours)?;
        block.step();
    }
    world.barrier()?;
    let seconds = start.elapsed().as_secs_f64();

    let cids = world.all_gather(&[world.local_cid().0])?;
    let mut lookups = [session.counters().cid_lookups];
    world.all_reduce(&mut lookups, op::sum)?;
    let counts: Vec<_> = world.ranks().map(|rank| grid.block(rank).cells.len()).collect();
    let Some(result) = world.gather_varying(&block.cells, &counts, Rank(0))? else { return Ok(()) };

    let way = match world.cid_exchange() {
        CidExchange::Pmix => format!("PMIx group info in {} lookups", lookups[0]),
        CidExchange::Fabric => "the members themselves".into(),
    };
    let (rows, columns, provider) = (grid.rows, grid.columns, session.provider());
    println!("{side} x {side} cells on {rows} x {columns} ranks over {provider}");
    println!("  local CIDs {cids:?}, learnt from {way}");
    let speed = (side * side) as f64 * steps as f64 / seconds / 1e6;
    println!("  {steps} steps in {seconds:.3} s, {speed:.0} million cell updates a second");
    if result != grid.solve_serially(steps) {
        return Err(Error::System("the result differs from a serial run".into()));
    }
    println!("  the result equals a serial run, bit for bit");
    Ok(())
}

fn argument(position: usize, default: usize) -> Result<usize> {
    std::env::args().nth(position).map_or(Ok(default), |text| {
        let usage = format!("`{text}` is not a number; usage: heat [SIDE [STEPS]]");
        text.parse().map_err(|_| Error::argument(usage))
    })
}

/// How the plate is shared out: `rows` by `columns` ranks, as near a square as can be.
struct Grid {
    side: usize,
    rows: usize,
    columns: usize,
}

impl Grid {
    fn new(side: usize, ranks: usize) -> Result<Self> {
        let rows = (1..=ranks.isqrt()).rfind(|&rows| ranks.is_multiple_of(rows)).unwrap_or(1);
        let columns = ranks / rows;
        if side < columns {
            return Err(Error::argument(format!("{ranks} ranks need a side of {columns} or more")));
        }
        Ok(Self { side, rows, columns })
    }

    /// The rows and the columns of the plate that belong to `rank`.
    fn area(&self, rank: Rank) -> [Range<usize>; 2] {
        let share = |part, parts| self.side * part / parts..self.side * (part + 1) / parts;
        let (row, column) = (rank.index() / self.columns, rank.index() % self.columns);
        [share(row, self.rows), share(column, self.columns)]
    }

    fn block(&self, rank: Rank) -> Block {
        Block::new(self.area(rank))
    }

    /// Above, below, left and right. The rim of the plate has none, and stays at zero.
    fn neighbours(&self, rank: Rank) -> [Rank; 4] {
        let (row, column) = (rank.index() / self.columns, rank.index() % self.columns);
        [(-1, 0), (1, 0), (0, -1), (0, 1)].map(|(down, right)| {
            let row = row.checked_add_signed(down).filter(|&row| row < self.rows);
            let column = column.checked_add_signed(right).filter(|&column| column < self.columns);
            row.zip(column).map_or(Rank::ABSENT, |(r, c)| Rank((r * self.columns + c) as u32))
        })
    }

    /// Every rank's cells in turn, from a run without messages.
    fn solve_serially(&self, steps: usize) -> Vec<f64> {
        let mut plate = Block::new([0..self.side, 0..self.side]);
        (0..steps).for_each(|_| plate.step());
        let areas = (0..self.rows * self.columns).map(|rank| self.area(Rank(rank as u32)));
        areas
            .flat_map(positions)
            .map(|(row, column)| plate.cells[row * self.side + column])
            .collect()
    }
}

/// A rectangle of cells, row by row, and the cells just outside it.
struct Block {
    width: usize,
    cells: Vec<f64>,
    next: Vec<f64>,
    /// Above, below, left and right.
    halos: [Vec<f64>; 4],
}

impl Block {
    /// No two neighbours start alike, so an edge that goes astray shows at once.
    fn new(area: [Range<usize>; 2]) -> Self {
        let [height, width] = area.clone().map(|range| range.len());
        let heat = |(row, column)| ((row * 31 + column * 17) % 101) as f64;
        let cells: Vec<_> = positions(area).map(heat).collect();
        let halos = [width, width, height, height].map(|len| vec![0.0; len]);
        Self { width, next: cells.clone(), cells, halos }
    }

    fn trade_edges(&mut self, world: &Communicator, neighbours: [Rank; 4]) -> Result<()> {
        let (cells, width, height) = (&self.cells, self.width, self.cells.len() / self.width);
        let first_column = Strided::new(cells, height, 1, width)?;
        let last_column = Strided::new(&cells[width - 1..], height, 1, width)?;
        let [above, below, left, right] = neighbours;
        let halos = self.halos.iter_mut().zip(neighbours).zip([DOWN, UP, RIGHT, LEFT]);
        world.scope(|scope| {
            for ((halo, neighbour), way) in halos {
                scope.receive(halo, neighbour, way)?;
            }
            scope.send(&cells[..width], above, UP)?;
            scope.send(&cells[cells.len() - width..], below, DOWN)?;
            scope.send(&first_column, left, LEFT)?;
            scope.send(&last_column, right, RIGHT)?;
            Ok(())
        })
    }

    /// Each cell becomes the mean of its four neighbours.
    fn step(&mut self) {
        let ([top, bottom, left, right], width) = (&self.halos, self.width);
        let row = |at: usize| self.cells.chunks_exact(width).nth(at);
        for (at, next) in self.next.chunks_exact_mut(width).enumerate() {
            let above = at.checked_sub(1).and_then(row).unwrap_or(top);
            let (below, own) = (row(at + 1).unwrap_or(bottom), &self.cells[at * width..][..width]);
            // Three passes without a branch, each of which the compiler vectorizes.
            for ((next, above), below) in next.iter_mut().zip(above).zip(below) {
                *next = above + below;
            }
            next[0] += left[at];
            next[1..].iter_mut().zip(own).for_each(|(next, left)| *next += left);
            let finish = |next: &mut f64, right: f64| *next = (*next + right) / 4.0;
            next.iter_mut().zip(&own[1..]).for_each(|(next, right)| finish(next, *right));
            finish(&mut next[width - 1], right[at]);
        }
        std::mem::swap(&mut self.cells, &mut self.next);
    }
}

fn positions([rows, columns]: [Range<usize>; 2]) -> impl Iterator<Item = (usize, usize)> {
    rows.flat_map(move |row| columns.clone().map(move |column| (row, column)))
}
