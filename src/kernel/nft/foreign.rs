//! Other programs' tables on the forward hook, as far as doctor understands their rules.

use super::uapi::*;
use super::{HEADER, Netfilter};
use crate::kernel::netlink::{Attributes, array};
use crate::kernel::{Result, Step};
use crate::plan::doctor::firewall::{Action, Field, Rule, Table, Test};
use crate::rules::layout::{POOL_TABLE_PREFIX, TABLE_NAME};
use netlink_packet_netfilter::nftables::{
    ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, TableMessage,
};
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterProtoFamily};
use nix::libc;
use std::collections::HashMap;

const FAMILIES: [(NetfilterProtoFamily, &str); 3] = [
    (NetfilterProtoFamily::Inet, "inet"),
    (NetfilterProtoFamily::IPv4, "ip"),
    (NetfilterProtoFamily::IPv6, "ip6"),
];

fn number(attributes: Attributes, kind: u16) -> Option<i32> {
    attributes.array(kind).map(i32::from_be_bytes)
}

impl Netfilter {
    fn dump_family<T>(
        &self,
        family: NetfilterProtoFamily,
        request: NfTablesMessage,
        read: impl Fn(Attributes) -> Option<T>,
    ) -> Result<Vec<T>> {
        let request = NetfilterMessage::new(NetfilterHeader::new(family, 0, 0), request);
        self.dump(request, |payload| read(Attributes::after(HEADER, payload)))
            .step(|| "list the nftables ruleset".into())
    }

    pub fn foreign_forward_tables(&self) -> Result<Vec<Table>> {
        let mut tables = Vec::new();
        for (family, word) in FAMILIES {
            let request = NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() });
            let awake = self.dump_family(family, request, |table| {
                table.text(NFTA_TABLE_NAME).filter(|name| {
                    name != TABLE_NAME
                        && !name.starts_with(POOL_TABLE_PREFIX)
                        && number(table, NFTA_TABLE_FLAGS).unwrap_or(0) & NFT_TABLE_F_DORMANT == 0
                })
            })?;
            let request = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
            let hooked = self.dump_family(family, request, |chain| {
                let on_forward =
                    number(chain.nested(NFTA_CHAIN_HOOK), NFTA_HOOK_HOOKNUM)? == libc::NF_INET_FORWARD;
                on_forward.then_some((
                    chain.text(NFTA_CHAIN_TABLE)?,
                    (chain.text(NFTA_CHAIN_NAME)?, number(chain, NFTA_CHAIN_POLICY)? == libc::NF_DROP),
                ))
            })?;
            for name in awake {
                let own = hooked.iter().filter(|(table, _)| *table == name);
                let hooked: Vec<_> = own.map(|(_, chain)| chain.clone()).collect();
                if !hooked.is_empty() {
                    tables.push(Table { family: word, chains: self.chains(family, &name)?, name, hooked });
                }
            }
        }
        Ok(tables)
    }

    fn chains(&self, family: NetfilterProtoFamily, table: &str) -> Result<HashMap<String, Vec<Rule>>> {
        let attributes = vec![RuleAttribute::Table(table.into())];
        let read = |rule: Attributes| {
            Some((rule.text(NFTA_RULE_CHAIN)?, read_rule(rule.nested(NFTA_RULE_EXPRESSIONS))))
        };
        let mut chains: HashMap<String, Vec<Rule>> = HashMap::new();
        for (chain, rule) in
            self.dump_family(family, NfTablesMessage::GetRule(RuleMessage { attributes }), read)?
        {
            chains.entry(chain).or_default().push(rule);
        }
        Ok(chains)
    }
}

/// nft and iptables compare each field right after loading it, so registers need no tracking.
fn read_rule(expressions: Attributes) -> Rule {
    let mut rule = Rule { tests: Vec::new(), action: Action::Continue };
    let (mut loaded, mut mask) = (None, None);
    for (_, expression) in expressions.all() {
        let kind = Attributes(expression).text(NFTA_EXPR_NAME).unwrap_or_default();
        let data = Attributes(expression).nested(NFTA_EXPR_DATA);
        let value = |kind: u16| data.nested(kind).bytes(NFTA_DATA_VALUE).map(Vec::from);
        let extension = data.text(if kind == "target" { NFTA_TARGET_NAME } else { NFTA_MATCH_NAME });
        match (kind.as_str(), extension.as_deref()) {
            ("counter" | "log" | "flow_offload", _) | ("match", Some("comment")) => {}
            ("meta" | "payload" | "ct", _) => (loaded, mask) = (read_field(&kind, data), None),
            ("bitwise", _)
                if mask.is_none()
                    && value(NFTA_BITWISE_XOR).is_some_and(|xor| xor.iter().all(|byte| *byte == 0)) =>
            {
                mask = value(NFTA_BITWISE_MASK);
            }
            ("cmp", _) => {
                rule.tests.push(match (loaded.take(), number(data, NFTA_CMP_OP), value(NFTA_CMP_DATA)) {
                    (Some(field), Some(op @ (libc::NFT_CMP_EQ | libc::NFT_CMP_NEQ)), Some(value)) => {
                        Test::Equals { field, mask: mask.take(), value, negated: op == libc::NFT_CMP_NEQ }
                    }
                    _ => Test::Other,
                })
            }
            ("match", Some("conntrack")) => rule.tests.push(read_state_match(data).unwrap_or(Test::Other)),
            ("immediate", _) => {
                rule.action = read_verdict(data.nested(NFTA_IMMEDIATE_DATA).nested(NFTA_DATA_VERDICT))
            }
            ("reject", _) | ("target", Some("REJECT")) => rule.action = Action::Drop,
            // Each of these may end in an accept: a verdict map, and a program in user space.
            ("lookup", _) if number(data, NFTA_LOOKUP_DREG) == Some(libc::NFT_REG_VERDICT) => {
                may_accept(&mut rule)
            }
            ("queue", _) | ("target", Some("NFQUEUE")) => may_accept(&mut rule),
            _ => {
                loaded = None;
                rule.tests.push(Test::Other);
            }
        }
    }
    rule
}

fn may_accept(rule: &mut Rule) {
    rule.tests.push(Test::Other);
    rule.action = Action::Accept;
}

fn read_field(kind: &str, data: Attributes) -> Option<Field> {
    let selector = match kind {
        "meta" => NFTA_META_KEY,
        "ct" => NFTA_CT_KEY,
        _ => NFTA_PAYLOAD_BASE,
    };
    Some(match (kind, number(data, selector)?) {
        ("meta", libc::NFT_META_IIFNAME) => Field::InputName,
        ("meta", libc::NFT_META_OIFNAME) => Field::OutputName,
        ("meta", libc::NFT_META_IIF) => Field::InputIndex,
        ("meta", libc::NFT_META_OIF) => Field::OutputIndex,
        ("meta", libc::NFT_META_NFPROTO) => Field::Family,
        ("payload", libc::NFT_PAYLOAD_NETWORK_HEADER) => {
            Field::Header(number(data, NFTA_PAYLOAD_OFFSET)?.try_into().ok()?)
        }
        ("ct", libc::NFT_CT_STATE) => Field::State,
        ("ct", libc::NFT_CT_STATUS) => Field::Status,
        _ => return None,
    })
}

/// `-m conntrack --ctstate` alone, from `struct xt_conntrack_mtinfo2` or 3.
fn read_state_match(data: Attributes) -> Option<Test> {
    /// The offsets of its fields `match_flags`, `invert_flags` and `state_mask`.
    const FIELDS: [usize; 3] = [146, 148, 150];
    let info = data.bytes(NFTA_MATCH_INFO).filter(|_| matches!(number(data, NFTA_MATCH_REV), Some(2 | 3)))?;
    let [tested, inverted, states] = FIELDS.map(|at| array(info, at).map(u16::from_ne_bytes));
    (tested? == XT_CONNTRACK_STATE).then_some(Test::Equals {
        field: Field::IptablesState,
        mask: Some(u32::from(states?).to_ne_bytes().into()),
        value: vec![0; 4],
        negated: inverted? & XT_CONNTRACK_STATE == 0,
    })
}

fn read_verdict(verdict: Attributes) -> Action {
    match (number(verdict, NFTA_VERDICT_CODE), verdict.text(NFTA_VERDICT_CHAIN)) {
        (Some(libc::NF_ACCEPT), _) => Action::Accept,
        (Some(libc::NF_DROP), _) => Action::Drop,
        (Some(libc::NFT_RETURN), _) => Action::Return,
        (Some(libc::NFT_JUMP), Some(chain)) => Action::Jump(chain),
        (Some(libc::NFT_GOTO), Some(chain)) => Action::Goto(chain),
        _ => Action::Continue,
    }
}
