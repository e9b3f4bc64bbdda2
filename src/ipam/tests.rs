use super::*;
use ipnetwork::IpNetwork;
use proptest::prelude::*;
use std::collections::BTreeSet;

/// The subnets are neighbours of this size, at the bottom, in the middle or at the top of a family.
const SIZE: u128 = 16;
const SUBNETS: u128 = 3;

/// A set of ranges in any order, of which two may share a subnet, and all addresses around them.
fn pools() -> impl Strategy<Value = (RangeSet, Vec<IpAddr>)> {
    let place = prop::sample::select(vec![
        (Family::V4, 0),
        (Family::V4, 0x0a00_00f0),
        (Family::V4, u128::from(u32::MAX) - (SUBNETS * SIZE - 1)),
        (Family::V6, (0xfd00 << 112) + u128::from(u64::MAX) - (SIZE - 1)),
        (Family::V6, u128::MAX - (SUBNETS * SIZE - 1)),
    ]);
    let offset = || prop::option::of(0..SIZE);
    let ranges = prop::collection::vec((0..SUBNETS, offset(), offset(), offset()), 1..6);
    (place, ranges).prop_map(|((family, base), wishes)| {
        let mut ranges: Vec<Range> = Vec::new();
        for (subnet, start, end, gateway) in wishes {
            let at = |offset: u128| from_number(family, base + subnet * SIZE + offset);
            let subnet = IpNetwork::new(at(0), family.pick(28, 124)).unwrap();
            let range = Range::new(subnet, start.map(at), end.map(at), gateway.map(at));
            let range = range.or_else(|_| Range::new(subnet, None, None, None)).unwrap();
            if !ranges.iter().any(|other| other.overlaps(&range)) {
                ranges.push(range);
            }
        }
        (RangeSet(ranges), (0..SUBNETS * SIZE).map(|offset| from_number(family, base + offset)).collect())
    })
}

fn offered(set: &RangeSet, cursor: Option<IpAddr>) -> Vec<IpAddr> {
    candidates(set, cursor).map(|assigned| assigned.ip()).collect()
}

proptest! {
    #![proptest_config(crate::seeded::cases())]

    #[test]
    fn every_address_but_the_gateways_is_offered_once((set, around) in pools(), cursor in 0..60usize) {
        let usable = |address: &&IpAddr| {
            set.0.iter().any(|range| range.start <= **address && **address <= range.end)
                && set.0.iter().all(|range| range.gateway != **address)
        };
        let mut offered = offered(&set, around.get(cursor).copied());
        offered.sort();
        prop_assert_eq!(offered, around.iter().filter(usable).copied().collect::<Vec<_>>());
    }

    #[test]
    fn the_capacity_is_the_number_of_offers((set, _) in pools()) {
        prop_assert_eq!(set.capacity(), offered(&set, None).len() as u128);
    }

    #[test]
    fn an_address_comes_with_the_prefix_and_gateway_of_its_range((set, _) in pools()) {
        for assigned in candidates(&set, None) {
            let range = set.0.iter().find(|range| range.contains(assigned.ip())).unwrap();
            prop_assert_eq!(crate::model::subnet_of(assigned.address), range.subnet);
            prop_assert_eq!(assigned.gateway, Some(range.gateway));
        }
    }

    #[test]
    fn a_freed_address_is_the_last_to_be_used_again((set, _) in pools()) {
        let mut round = offered(&set, None);
        for cursor in round.clone() {
            round.rotate_left(1);
            prop_assert_eq!(&offered(&set, Some(cursor)), &round);
        }
    }

    #[test]
    fn a_request_is_granted_only_for_an_address_on_offer((set, around) in pools()) {
        let on_offer: BTreeSet<IpAddr> = offered(&set, None).into_iter().collect();
        for address in around {
            let granted = first_within(&set, &[address]).map(|assigned| assigned.ip());
            prop_assert_eq!(granted, on_offer.get(&address).copied());
        }
    }

    #[test]
    fn a_vast_range_is_entered_at_the_cursor(host in 1..u64::MAX) {
        let subnet: IpNetwork = "fd00::/64".parse().unwrap();
        let set = RangeSet(vec![Range::new(subnet, None, None, None).unwrap()]);
        let at = |host: u64| from_number(Family::V6, to_number(subnet.ip()) + u128::from(host));
        prop_assert_eq!(candidates(&set, Some(at(host))).next().map(|next| next.ip()), Some(at(host + 1)));
    }
}
