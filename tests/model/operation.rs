//! What can happen to a node.

use crate::setup::Pool;

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    /// Operations that run at the same time. As with a runtime, no two are on one container.
    Run(Vec<Operation>),
    /// The call sees none of the node's processes.
    FromOtherPidNamespace(Operation),
    Flush,
    WipeClaims,
    /// Only the claims that no live container needs, which leaves the reference host-local safe to use.
    WipeClaimsOfTheDead,
    /// The host gets other addresses in the subnets that `publishOn` names.
    Renumber,
    /// With a seed, the power cut tears some files.
    Reboot(Option<u64>),
}

/// The numbers are slots.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    /// ADD of a new container. The slot's former one, which is dead, never gets its DEL.
    Start(usize, Plan),
    /// ADD again: in the same sandbox, or in a new one if that is lost.
    Add(usize),
    /// ADD in a new sandbox while the old one is still there.
    Replace(usize),
    Check(usize),
    Del(usize),
    /// The task ends and no DEL comes, so the sandbox stays.
    Stop(usize),
    /// The sandbox goes with its tasks, and no DEL comes.
    Lose(usize),
    Tear(usize, File),
    Gc,
    Daemon,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum File {
    Record,
    Claim,
}

/// A container as its runtime wants it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Plan {
    pub number: u32,
    pub maker: Maker,
    /// Its ID is a UUID, as a Nomad alloc's.
    pub is_alloc: bool,
    pub has_task: bool,
    pub port: Option<u16>,
}

/// Who makes a container's interface.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Maker {
    Allocnet,
    /// The reference plugins serve its first ADD, and allocnet every later call.
    Reference,
    /// The reference macvlan, with allocnet as its IPAM.
    Macvlan,
}

impl Plan {
    pub fn id(&self) -> String {
        match self.is_alloc {
            true => format!("{:08}-0000-4000-8000-000000000000", self.number),
            false => format!("container-{:08}", self.number),
        }
    }

    pub fn pool(&self) -> Pool {
        if self.maker == Maker::Macvlan { Pool::Macvlan } else { Pool::Bridge }
    }

    pub fn shares_port_with(&self, other: &Self) -> bool {
        self != other && self.port.is_some() && self.port == other.port
    }

    /// Only two Nomad allocs may claim one port.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.shares_port_with(other) && !(self.is_alloc && other.is_alloc)
    }
}

impl Step {
    pub fn operations(&self) -> &[Operation] {
        match self {
            Self::Run(operations) => operations,
            Self::FromOtherPidNamespace(operation) => std::slice::from_ref(operation),
            _ => &[],
        }
    }

    /// Whether this is a pass that nothing disturbs or blinds, and so has to finish its job.
    pub fn is_full_pass(&self) -> bool {
        matches!(self, Self::Run(operations) if matches!(operations[..], [only] if only.is_pass()))
    }

    /// What the step adds to the tally.
    pub fn names(&self) -> Vec<&'static str> {
        let own = match self {
            Self::Run(operations) if operations.len() == 1 => Vec::new(),
            Self::Run(operations) => vec!["of all these, concurrent"; operations.len()],
            Self::FromOtherPidNamespace(_) => vec!["of all these, from another PID namespace"],
            Self::Flush => vec!["flush"],
            Self::WipeClaims => vec!["wiped claims"],
            Self::WipeClaimsOfTheDead => vec!["wiped claims of the dead"],
            Self::Renumber => vec!["new host address"],
            Self::Reboot(_) => vec!["reboot"],
        };
        self.operations().iter().map(|operation| operation.name()).chain(own).collect()
    }
}

impl Operation {
    pub fn slot(self) -> Option<usize> {
        match self {
            Self::Start(slot, _)
            | Self::Add(slot)
            | Self::Replace(slot)
            | Self::Check(slot)
            | Self::Del(slot)
            | Self::Stop(slot)
            | Self::Lose(slot)
            | Self::Tear(slot, _) => Some(slot),
            Self::Gc | Self::Daemon => None,
        }
    }

    pub fn is_add(self) -> bool {
        matches!(self, Self::Start(..) | Self::Add(_) | Self::Replace(_))
    }

    pub fn ends_a_sandbox(self) -> bool {
        matches!(self, Self::Replace(_) | Self::Del(_) | Self::Lose(_))
    }

    pub fn is_pass(self) -> bool {
        matches!(self, Self::Gc | Self::Daemon)
    }

    pub fn is_by_reference(self) -> bool {
        matches!(self, Self::Start(_, plan) if plan.maker == Maker::Reference)
    }

    fn name(self) -> &'static str {
        match self {
            Self::Start(_, plan) => match plan.maker {
                Maker::Allocnet => "first ADD",
                Maker::Reference => "first ADD by the reference plugins",
                Maker::Macvlan => "first ADD under macvlan",
            },
            Self::Add(_) => "repeated ADD",
            Self::Replace(_) => "ADD in a second sandbox",
            Self::Check(_) => "CHECK",
            Self::Del(_) => "DEL",
            Self::Stop(_) => "ended task",
            Self::Lose(_) => "lost namespace",
            Self::Tear(..) => "torn file",
            Self::Gc => "gc",
            Self::Daemon => "daemon pass",
        }
    }
}
