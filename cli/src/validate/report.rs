//! The file that `--report` writes, which tells someone who was not there what ran on what.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tagweave::{Communicator, Rank, Registry, Result, Session};
use tagweave_conformance::{Outcome, Plan};

use super::pairs;
use crate::info::{Details, Host};
use crate::job::share;
use crate::print;

#[derive(Serialize, Deserialize)]
struct Node {
    /// Its ranks in the job.
    ranks: Vec<Rank>,
    #[serde(flatten)]
    host: Host,
    /// What the provider says of itself there.
    provider: Details,
}

/// All ranks call this, and rank 0 writes the file. It returns the lines to print.
pub(super) fn write(
    file: &Path,
    registry: &Registry,
    plan: &Plan,
    checks: &[Outcome],
) -> Result<Vec<String>> {
    let session = Session::open()?;
    let world = session.world()?;
    let nodes = survey(&world, registry)?;
    let changed = session.parameters().iter().filter(|it| it.text != it.spec.default);
    let mut report = json!({
        "provider": session.provider(),
        "tag_layout": session.properties().layout.to_string(),
        "cid_exchange": format!("{:?}", world.cid_exchange()).to_lowercase(),
        "parameters": changed.map(|it| (it.spec.name, &it.text)).collect::<BTreeMap<_, _>>(),
        "scale": plan.scale,
        "nodes": nodes,
        "checks": checks,
    });
    let save = |report: &_| match world.rank() {
        Rank(0) => print::save(file, &(print::json(report) + "\n")),
        _ => Ok(()),
    };
    // A fabric that has failed a check may not get through the timing.
    save(&report)?;

    let ends: Vec<_> = match &nodes[..] {
        [only] => only.ranks.iter().take(2).map(|&rank| (rank, &*only.host.name)).collect(),
        _ => nodes.iter().map(|node| (node.ranks[0], &*node.host.name)).collect(),
    };
    let pairs = pairs::measure(&world, &ends)?;
    report["pairs"] = json!(pairs);
    save(&report)?;
    let mut lines = vec![String::new()];
    lines.extend(pairs::summary(&pairs));
    lines.push(format!("the report is in {}", file.display()));
    Ok(lines)
}

/// Every node, as its first rank sees it.
fn survey(world: &Communicator, registry: &Registry) -> Result<Vec<Node>> {
    let (session, neighbours) = (world.session(), world.split_by_node()?);
    let ranks = neighbours.all_gather(&[world.rank()])?;
    let own = (neighbours.rank() == Rank(0)).then(|| Node {
        ranks,
        host: Host::here(session.parameters(), &registry.devices(session.parameters(), 0)),
        provider: crate::info::details(session.properties()),
    });
    Ok(share(world, &own)?.into_iter().flatten().collect())
}
