//! The `ofi` provider: tagged messages on libfabric's reliable datagram endpoints.
//!
//! [`Ofi`] chooses one of libfabric's providers (`choice`), works out how to use it (`plan`),
//! and opens it behind safe wrappers (`fabric`). `provider` runs the protocol of `wire` on it.

mod choice;
mod fabric;

mod parameters;
mod plan;
mod provider;
mod wire;

use parking_lot::Mutex;
use tagweave_common::parameters::Spec;
use tagweave_common::{
    Capabilities, Component, Context, Error, Offer, Properties, Provider, Result,
};

use crate::fabric::{Description, Info, Library, Objects, Region, Wishes, set_default};
use crate::plan::{Matching, Plan};
use crate::provider::OfiProvider;

/// The bid on a fabric whose native interface is libfabric. It beats UCX's highest.
const PRIORITY_ON_OWN_FABRIC: u8 = 80;
/// The bid anywhere else, which wins only when `ofi` is asked for.
const PRIORITY_ELSEWHERE: u8 = 5;

/// The component that offers libfabric.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ofi;

impl Component for Ofi {
    fn name(&self) -> &'static str {
        "ofi"
    }

    fn parameters(&self) -> Vec<&'static Spec> {
        parameters::all()
    }

    fn query(&self, context: &Context<'_>) -> Result<Offer> {
        Ok(match choice::own_fabric(context.devices) {
            Some((device, fabric)) => Offer {
                priority: PRIORITY_ON_OWN_FABRIC,
                reason: format!("{} is an active {fabric} port", device.name),
            },
            None => Offer {
                priority: PRIORITY_ELSEWHERE,
                reason: "there is no active EFA, Slingshot or Omni-Path port".into(),
            },
        })
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Provider>> {
        // Ranks that are threads would otherwise set variables while libfabric reads them.
        static OPENING: Mutex<()> = Mutex::new(());
        let _alone = OPENING.lock();

        // Omni-Path's libraries, which libfabric may link, take over signals as they load.
        set_default("IPATH_NO_BACKTRACE", 1);
        set_default("HFI_NO_BACKTRACE", 1);
        let library = Library::load(context.parameters.get(&parameters::LIBRARY).as_deref())?;
        for (variable, value) in plan::variables(library.version, context) {
            set_default(variable, value);
        }

        let (info, description, plan) = select(library, context)?;
        let properties = properties(library, &description, &plan);
        for (name, value) in &properties.details {
            context.log.say(format_args!("ofi: {name}: {value}"));
        }
        let objects =
            Objects::open(info, context.job_size as usize, plan.shared_memory.then(Region::new))?;
        Ok(Box::new(OfiProvider::new(objects, &description, plan, properties, library, context)?))
    }
}

/// Finds the endpoint to open and the way to use it.
fn select(library: &'static Library, context: &Context<'_>) -> Result<(Info, Description, Plan)> {
    let list = |wishes| {
        Info::list(library, wishes)
            .map_err(|cause| Error::system("list libfabric's providers", cause))
    };
    let best = |wishes| -> Result<Info> {
        let mut infos = list(wishes)?;
        let descriptions: Vec<_> = infos.iter().map(Info::describe).collect();
        Ok(infos.swap_remove(choice::choose(&descriptions, context)?))
    };
    let registration = context.parameters.get(&parameters::REGISTRATION) == "always";
    let mut wishes = Wishes { directed: false, registration };
    let mut chosen = best(wishes);
    let has_hardware = context.devices.iter().any(|device| device.active);
    let misses_hardware = |info: &Info| has_hardware && info.describe().needs_no_hardware();
    if !wishes.registration && chosen.as_ref().map_or(true, misses_hardware) {
        // A provider that needs its buffers registered is listed only for those who offer that.
        wishes.registration = true;
        chosen = best(wishes);
    }
    let mut info = chosen?;
    let mut description = info.describe();
    if Matching::choose(&description, library.version, context.parameters)? == Matching::Libfabric {
        let same = |other: &Info| {
            let other = other.describe();
            (&other.provider, &other.domain) == (&description.provider, &description.domain)
        };
        if let Some(other) = list(Wishes { directed: true, ..wishes })?.into_iter().find(same) {
            (description, info) = (other.describe(), other);
        }
    }
    let plan = Plan::new(&description, library.version, context.parameters)?;
    Ok((info, description, plan))
}

fn properties(library: &Library, description: &Description, plan: &Plan) -> Properties {
    let registration = match (description.needs_registration, plan.registers) {
        (true, _) => "by tagweave, as FI_MR_LOCAL asks",
        (false, true) => "by tagweave",
        (false, false) => "left to libfabric",
    };
    Properties {
        layout: plan.tags.layout,
        capabilities: Capabilities::EXTENDED_CID,
        layout_parameter: Some(parameters::TAG_MODE.spec.name),
        details: vec![
            ("library", library.path.display().to_string()),
            ("version", library.version.to_string()),
            ("provider", description.provider.clone()),
            ("domain", description.domain.clone()),
            ("tag mode", plan.tag_mode.into()),
            ("matching", plan.matching.to_string()),
            ("registration", registration.into()),
            ("longest whole message", plan.whole_limit.to_string()),
        ],
    }
}
