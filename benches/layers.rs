//! The cost of the steps that every message takes: match bits, CID lookup and matching.

#![allow(missing_docs)]

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use tagweave::provider::{
    CidTable, Envelope, LocalCid, Pattern, Rank, RemoteCid, Tag, TagFilter, TagLayout,
};
use tagweave_engine::matching::{Posted, Unexpected};

const DEPTHS: [u32; 5] = [1, 16, 256, 4096, 65536];

fn envelope(tag: u32) -> Envelope {
    Envelope { cid: RemoteCid(3), source: Rank(1), tag: Tag(tag as i32) }
}

fn pattern(tag: u32, source: Option<Rank>) -> Pattern {
    Pattern { cid: LocalCid(3), source, tag: TagFilter::Exactly(Tag(tag as i32)) }
}

/// Every number below `depth`, which is a power of two, out of order.
fn shuffled(depth: u32) -> impl Iterator<Item = u32> {
    (0..depth).map(move |number| number.wrapping_mul(40_503).wrapping_add(11) % depth)
}

fn match_bits(criterion: &mut Criterion) {
    let layout = TagLayout { protocol_bits: 0, cid_bits: 20, rank_bits: 20, tag_bits: 24 };
    let mut group = criterion.benchmark_group("match bits");
    group.bench_function("encode", |bencher| {
        bencher.iter(|| black_box(&layout).encode(black_box(&envelope(9))))
    });
    group.bench_function("select", |bencher| {
        bencher.iter(|| black_box(&layout).select(black_box(&pattern(9, None))))
    });
    let bits = layout.encode(&envelope(9));
    group.bench_function("decode", |bencher| {
        bencher.iter(|| black_box(&layout).decode(black_box(bits)))
    });
}

fn cid_lookup(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("CID lookup");
    let runs: Vec<_> = (0..65536).map(|rank| (RemoteCid(rank % 7), 1)).collect();
    for (name, table) in
        [("global", CidTable::Global(RemoteCid(3))), ("extended", CidTable::from_runs(&runs))]
    {
        group.bench_function(name, |bencher| {
            bencher.iter(|| black_box(&table).get(black_box(Rank(4242))))
        });
    }
}

/// Fills a queue to its depth and empties it in another order. An element is one message.
fn matching(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("matching");
    for depth in DEPTHS {
        group.throughput(Throughput::Elements(depth.into()));
        for (kind, any_source_every) in [("exact", u32::MAX), ("mixed", 2)] {
            let pattern = |tag: u32| pattern(tag, (tag % any_source_every != 1).then_some(Rank(1)));
            let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
            group.bench_function(BenchmarkId::new(format!("posted {kind}"), depth), |bencher| {
                bencher.iter(|| {
                    (0..depth).for_each(|tag| _ = posted.push(&pattern(tag), tag));
                    shuffled(depth)
                        .for_each(|tag| assert_eq!(posted.take(&envelope(tag)), Some(tag)));
                })
            });
            group.bench_function(
                BenchmarkId::new(format!("unexpected {kind}"), depth),
                |bencher| {
                    bencher.iter(|| {
                        (0..depth).for_each(|tag| _ = unexpected.push(envelope(tag), tag));
                        shuffled(depth).for_each(|tag| {
                            assert_eq!(unexpected.take(&pattern(tag)), Some((envelope(tag), tag)))
                        });
                    })
                },
            );
        }
    }
}

criterion_group!(benches, match_bits, cid_lookup, matching);
criterion_main!(benches);
