//! Opens each provider, since nothing less proves that it can be used.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use tagweave::provider::{Capabilities, Component, Context, Properties};

use super::fact;

/// What a provider says of itself, such as its library's version and file.
pub(crate) type Details = BTreeMap<String, String>;

/// What came of opening one provider.
#[derive(Serialize)]
pub(super) struct Trial {
    name: &'static str,
    available: bool,
    /// Why it bids as it does, or why it cannot be used.
    reason: String,
    extended_cid: bool,
    #[serde(flatten)]
    facts: Option<Facts>,
}

#[derive(Serialize)]
struct Facts {
    priority: u8,
    flags: Vec<&'static str>,
    tag_layout: String,
    max_tag: i32,
    max_rank: u32,
    max_cid: u32,
    details: Details,
}

impl Trial {
    pub fn of(component: &dyn Component, context: &Context<'_>) -> Self {
        let name = component.name();
        let offer = component.query(context);
        match offer.and_then(|offer| Ok((offer, component.open(context)?.properties()))) {
            Ok((offer, properties @ Properties { layout, capabilities, .. })) => Self {
                name,
                available: true,
                reason: offer.reason,
                extended_cid: capabilities.contains(Capabilities::EXTENDED_CID),
                facts: Some(Facts {
                    priority: offer.priority,
                    flags: capabilities.iter_names().map(|(name, _)| name).collect(),
                    tag_layout: layout.to_string(),
                    max_tag: layout.max_tag().0,
                    max_rank: layout.max_rank().0,
                    max_cid: layout.max_cid().0,
                    details: details(&properties),
                }),
            },
            Err(why) => {
                let reason = why.to_string();
                Self { name, available: false, reason, extended_cid: false, facts: None }
            }
        }
    }
}

pub(crate) fn details(properties: &Properties) -> Details {
    properties.details.iter().map(|(name, value)| (name.to_string(), value.clone())).collect()
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, reason, facts, .. } = self;
        let Some(Facts { priority, flags, tag_layout, max_tag, max_rank, max_cid, details }) =
            facts
        else {
            return writeln!(f, "{name}: unavailable: {reason}");
        };
        writeln!(f, "{name}: available at priority {priority}: {reason}")?;
        fact(f, "flags", if flags.is_empty() { "none".into() } else { flags.join(", ") })?;
        fact(f, "match bits", tag_layout)?;
        fact(f, "largest", format_args!("tag {max_tag}, rank {max_rank}, CID {max_cid}"))?;
        details.iter().try_for_each(|(name, value)| fact(f, name, value))
    }
}
