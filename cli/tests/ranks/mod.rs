//! The programs that the launcher's tests run as ranks, most of them on the bare PMIx client.

use std::sync::mpsc::{self, Receiver};
use std::{env, process, thread};

use tagweave::{Rank, Session, Tag};
use tagweave_common::{LocalCid, Parameters, PeerId, RemoteCid, Result};
use tagweave_pmix::{Client, ContextId, Event};

/// The first argument that makes the test program a rank.
pub const RANK: &str = "as-rank";

pub fn main(role: &str) -> Result<()> {
    match role {
        "session-open" => Session::open().map(drop),
        "session-panic" => panic_in_the_last_rank(),
        _ => on_the_client(role),
    }
}

fn panic_in_the_last_rank() -> Result<()> {
    let world = Session::open()?.world()?;
    world.barrier()?;
    let last = Rank(world.size() as u32 - 1);
    assert_ne!(world.rank(), last);
    world.receive(&mut 0u32, last, Tag(0)).map(drop)
}

fn on_the_client(role: &str) -> Result<()> {
    let (sender, events) = mpsc::channel();
    let client = Client::connect(&Parameters::default(), move |event| drop(sender.send(event)))?;
    match role {
        "describe" => describe(&client)?,
        "groups" => groups(&client)?,
        "survive" => survive(&client, &events),
        "wait" => {
            println!("{}", env::var("PMIX_NAMESPACE").unwrap());
            loop {
                thread::park();
            }
        }
        "vanish" => process::exit(0),
        "abort" => client.abort(256, "the input is wrong"),
        "finish" => {}
        _ => panic!("there is no role `{role}`"),
    }
    client.finalize();
    Ok(())
}

fn world(client: &Client) -> Vec<PeerId> {
    (0..client.job().size).map(|index| PeerId { index, ..client.job().me }).collect()
}

/// Prints the job as this rank sees it, once it has checked every rank's published value.
fn describe(client: &Client) -> Result<()> {
    let job = client.job();
    client.put("rank", &job.me.index.to_le_bytes())?;
    client.commit()?;
    client.fence(false)?;
    for peer in world(client) {
        assert_eq!(client.get(peer, "rank")?, peer.index.to_le_bytes());
        assert_eq!(client.is_local(peer), client.node_of(peer) == client.node_of(job.me));
    }
    assert!(job.one_machine);
    let nodes: Vec<_> =
        world(client).into_iter().map(|peer| client.node_of(peer).unwrap()).collect();
    let set = |name: String| {
        let ranks: Vec<_> =
            client.process_set(&name).unwrap().iter().map(|peer| peer.index).collect();
        format!("{name}={ranks:?}")
    };
    let sets = client.process_sets().into_iter().map(set).collect::<Vec<_>>().join(" ");
    println!(
        "{}: {} of {}, {} nodes {nodes:?}, {sets}",
        job.me.index, job.local_rank, job.local_size, job.nodes
    );
    client.fence(true)
}

fn construct(client: &Client, name: &str, cid: u32) -> Result<ContextId> {
    let (sender, answer) = mpsc::channel();
    client
        .construct(name, &world(client), LocalCid(cid), move |context| drop(sender.send(context)));
    answer.recv().unwrap()
}

/// Builds groups with a different CID in each member, then asks for all at once, the last first.
fn groups(client: &Client) -> Result<()> {
    let cid = |group: u32, peer: PeerId| 100 * group + peer.index;
    let (sender, answers) = mpsc::channel();
    let ask = |group: u32, context| {
        for peer in world(client) {
            let sender = sender.clone();
            client.remote_cid(peer, context, move |found| {
                drop(sender.send((cid(group, peer), found)))
            });
        }
    };
    let mut contexts = Vec::new();
    for group in 0..12 {
        let context = construct(client, &format!("group {group}"), cid(group, client.job().me))?;
        contexts.push((group, context));
        // What is fetched now must not be taken for a later group's.
        if group == 3 {
            ask(group, context);
        }
    }
    contexts.into_iter().rev().for_each(|(group, context)| ask(group, context));
    drop(sender);
    for (expected, found) in answers {
        assert_eq!(found?, RemoteCid(expected));
    }
    let (sender, answer) = mpsc::channel();
    client.destruct("group 0", &world(client), move |result| drop(sender.send(result)));
    answer.recv().unwrap()
}

/// Waits for a rank that never comes.
fn survive(client: &Client, events: &Receiver<Event>) {
    println!("construct: {}", construct(client, "all", 0).unwrap_err());
    println!("fence: {}", client.fence(false).unwrap_err());
    let Ok(Event::Ended(peer, _)) = events.try_recv() else { panic!("no event came first") };
    println!("event: {peer}");
}
