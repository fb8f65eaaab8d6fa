//! The addresses that are not those of public hosts.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// What kind of address this is, unless it is a public one.
pub fn special(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => v4(address),
        IpAddr::V6(address) => v6(address),
    }
}

fn v4(address: Ipv4Addr) -> Option<&'static str> {
    match address.octets() {
        // Linux takes 0.0.0.0 for this machine.
        [127 | 0, ..] => Some("loopback"),
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] => Some("private"),
        [169, 254, ..] => Some("link-local"),
        [192, 0, 0 | 2, _] | [192, 88, 99, _] | [198, 18 | 19, ..] | [198, 51, 100, _] | [203, 0, 113, _] => {
            Some("reserved")
        }
        // Azure serves each virtual machine's agent on the first.
        [168, 63, 129, 16] | [224..=255, ..] => Some("reserved"),
        _ => None,
    }
}

fn v6(address: Ipv6Addr) -> Option<&'static str> {
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => Some("loopback"),
        // NAT64 leads to the IPv4 address at its end.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] => v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low))),
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => Some("private"),
        [0xfe80..=0xfebf, ..] => Some("link-local"),
        // Teredo and other protocols' own, 6to4, and the ranges for documentation.
        [0x2001, 0..=0x1ff | 0xdb8, ..] | [0x2002, ..] | [0x3fff, 0..=0xfff, ..] => Some("reserved"),
        [0x2000..=0x3fff, ..] => None,
        _ => Some("reserved"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_range_is_known_to_its_edges() {
        for (kind, addresses) in [
            (Some("loopback"), "127.255.255.255 0.0.0.0 :: ::1 ::ffff:127.0.0.1"),
            (Some("private"), "10.0.0.0 172.16.0.0 172.31.255.255 192.168.0.1 100.64.0.0 fd00::1 64:ff9b::10.0.0.1"),
            (Some("link-local"), "169.254.0.1 ::ffff:169.254.0.1 fe80::1 febf::1"),
            (
                Some("reserved"),
                "192.0.2.1 198.19.0.1 224.0.0.1 255.255.255.255 ::10.0.0.1 2002:a00:1:: 2001::1 ff02::1",
            ),
            (None, "11.0.0.0 172.15.255.255 172.32.0.0 100.128.0.0 223.255.255.255 2001:200::1 64:ff9b::11.0.0.1"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(special(address.parse().unwrap()), kind, "{address}");
            }
        }
    }
}
