//! The kernels that move tokens between ranks, and those around NCCL's calls for that.

use super::arithmetic::VECTOR_BYTES;
use super::link::{Link, WARP};
use super::routing::{Matrix, Routing, bytes, numbers, part};
use crate::boundary::violation;
use crate::cuda::heap::{JUNK, Span};
use crate::cuda::kernel::{Kernel, Launch};
use crate::cuda::races::Mode::{Read, Write};
use crate::cuda::work::Uses;

/// A matrix's three places.
struct Rows {
    from: Span,
    through: Span,
    to: Span,
    matrix: Matrix,
}

struct Call {
    link: Option<Link>,
    routing: Routing,
    matrices: Vec<Rows>,
}

impl Call {
    fn read(launch: &Launch) -> Self {
        let (fields, is_dispatch) = (&mut launch.fields(), launch.name.starts_with(DISPATCH.name));
        let link =
            (launch.parameters[0].len() == TRANSFER_BYTES).then(|| Link::read(launch, fields));
        let routing = Routing::read(launch, fields);
        let (tokens, all) = (routing.tokens, routing.ranks * routing.max_tokens);
        let count = if link.is_some() || launch.parameters.len() > 1 {
            2
        } else {
            0
        };
        let rows = |matrix: Matrix| Rows {
            from: matrix.rows(launch, matrix.from, if is_dispatch { tokens } else { all }),
            through: matrix.rows(launch, matrix.through, all),
            to: matrix.rows(launch, matrix.to, tokens),
            matrix,
        };
        let matrices = Vec::from_iter(
            (0..count)
                .map(|_| Matrix::read(fields))
                .filter(|it| it.row_bytes > 0)
                .map(rows),
        );
        if let Some(link) = &link {
            (routing.addresses.iter())
                .for_each(|&address| link.require_mapped(address, routing.received_ids.len));
            (matrices.iter())
                .for_each(|rows| link.require_mapped(rows.matrix.through, rows.through.len));
            if launch.name.ends_with("in_packets") {
                link.require_slots(slots(&routing, &matrices, is_dispatch));
            }
            let (pieces, bytes, row_bytes) =
                (fields.u32(), fields.u32(), matrices[0].matrix.row_bytes);
            if !matches!(bytes, 512..=4096)
                || bytes % 512 != 0
                || pieces != row_bytes.div_ceil(bytes)
            {
                violation!(
                    "{} cannot cut {row_bytes} bytes into {pieces} pieces of {bytes}",
                    launch.name
                );
            }
        }
        Self {
            link,
            routing,
            matrices,
        }
    }

    fn uses(launch: &Launch) -> Uses {
        let Self {
            link,
            routing,
            matrices,
        } = Self::read(launch);
        let own = [
            routing.sent_ids,
            routing.received_ids,
            routing.received_weights,
        ]
        .map(|span| (span, Write));
        let rows = matrices
            .iter()
            .flat_map(|rows| [(rows.from, Read), (rows.through, Write), (rows.to, Write)]);
        let all = [(routing.ids, Read), (routing.weights, Read)]
            .into_iter()
            .chain(own)
            .chain(rows);
        all.chain(link.map(|link| link.uses()))
            .filter(|(span, _)| span.len > 0)
            .collect()
    }

    /// Sends each rank what `data` gives for it, or leaves garbage in `spoiled`.
    fn exchange(&self, spoiled: &[Span], data: impl Fn(usize) -> Vec<u8>) -> Option<Vec<Vec<u8>>> {
        let routing = &self.routing;
        let mut shape = vec![routing.max_tokens, routing.top_k, routing.experts];
        shape.extend(self.matrices.iter().map(|rows| rows.matrix.row_bytes));
        let received = self
            .link
            .as_ref()
            .expect("it is a peer kernel")
            .exchange(&shape, data);
        if received.is_none() {
            spoiled
                .iter()
                .for_each(|span| span.write(&vec![JUNK; span.len]));
        }
        received
    }

    /// Some tokens' rows of each matrix, of which the first token has row `first`.
    fn pack(&self, first: usize, tokens: &[usize]) -> Vec<u8> {
        let row = |rows: &Rows, token| part(rows.from, first + token, rows.matrix.row_bytes).read();
        (self.matrices.iter())
            .flat_map(|rows| tokens.iter().flat_map(move |token| row(rows, token)))
            .collect()
    }

    /// Puts what `rank` has packed into its rows.
    fn unpack(&self, rank: usize, tokens: &[usize], mut data: &[u8]) {
        for (rows, token) in
            (self.matrices.iter()).flat_map(|rows| tokens.iter().map(move |token| (rows, token)))
        {
            let row;
            (row, data) = data.split_at(rows.matrix.row_bytes);
            part(
                rows.through,
                rank * self.routing.max_tokens + token,
                row.len(),
            )
            .write(row);
        }
    }

    fn dispatch(&self) {
        let (routing, choices) = (&self.routing, self.routing.send_choices());
        let arrays = [routing.received_ids, routing.received_weights];
        let data = |to| {
            [
                routing.only_of(to, &choices).concat(),
                self.pack(0, &routing.tokens_for(to, &choices[0])),
            ]
            .concat()
        };
        let spoiled = Vec::from_iter(self.matrices.iter().map(|rows| rows.through));
        let len = routing.sent_ids.len;
        for (from, data) in self.exchange(&spoiled, data).iter().flatten().enumerate() {
            (arrays.iter().zip(data.chunks(len)))
                .for_each(|(&all, own)| part(all, from, len).write(own));
            self.unpack(
                from,
                &routing.tokens_for(routing.rank, &numbers(&data[..len])),
                &data[2 * len..],
            );
        }
    }

    fn combine(&self) {
        let routing = &self.routing;
        let data = |to| {
            let ids = numbers(&part(routing.received_ids, to, routing.sent_ids.len).read());
            self.pack(
                to * routing.max_tokens,
                &routing.tokens_for(routing.rank, &ids),
            )
        };
        let spoiled = Vec::from_iter(self.matrices.iter().map(|rows| rows.to));
        if let Some(all) = self.exchange(&spoiled, data) {
            let sent = numbers(&routing.sent_ids.read());
            (all.iter().enumerate())
                .for_each(|(from, data)| self.unpack(from, &routing.tokens_for(from, &sent), data));
            self.add_results();
        }
    }

    fn add_results(&self) {
        let (routing, rows) = (&self.routing, &self.matrices[0]);
        let sent = numbers(&routing.sent_ids.read());
        for (token, ids) in sent.chunks(routing.top_k).take(routing.tokens).enumerate() {
            let row = |of: &Rows, rank| {
                part(
                    of.through,
                    rank * routing.max_tokens + token,
                    of.matrix.row_bytes,
                )
                .read()
            };
            let owners = (0..routing.ranks)
                .filter(|&rank| ids.iter().any(|&id| routing.owner(id) == Some(rank)));
            let (terms, out) = (
                Vec::from_iter(owners.map(|rank| row(rows, rank))),
                part(rows.to, token, rows.matrix.row_bytes),
            );
            match rows.matrix.float.filter(|_| !terms.is_empty()) {
                Some(float) => out.write(&float.sum(&terms, 1)),
                None => out.write(&vec![0; out.len]),
            }
            if let Some(floats) = self.matrices.get(1) {
                let of = |(k, &id): (usize, _)| {
                    routing
                        .owner(id)
                        .map_or(0, |rank| numbers(&row(floats, rank))[k])
                };
                let values = Vec::from_iter(ids.iter().enumerate().map(of));
                part(floats.to, token, 4 * ids.len()).write(&bytes(&values));
            }
        }
    }
}

/// As `small.cuh` takes them.
fn slots(routing: &Routing, matrices: &[Rows], is_dispatch: bool) -> usize {
    let (tokens, choices) = (routing.max_tokens, routing.max_tokens * routing.top_k);
    let row_bytes = Vec::from_iter(matrices.iter().map(|rows| rows.matrix.row_bytes));
    match is_dispatch {
        true => (row_bytes.iter()).fold(choices, |sum, bytes| {
            sum + (tokens * bytes).div_ceil(VECTOR_BYTES)
        }),
        false => {
            tokens * row_bytes[0].div_ceil(VECTOR_BYTES).next_multiple_of(WARP)
                + (matrices.len() - 1) * choices
        }
    }
}

const ROUTING_BYTES: usize = 72;
const TRANSFER_BYTES: usize = 40 + ROUTING_BYTES + 2 * 32 + 8;

pub const DISPATCH: Kernel = Kernel {
    name: "nccl_rs_dispatch",
    parameter_sizes: &[TRANSFER_BYTES],
    uses: Call::uses,
    run: |launch| Call::read(launch).dispatch(),
};

pub const COMBINE: Kernel = Kernel {
    name: "nccl_rs_combine",
    run: |launch| Call::read(launch).combine(),
    ..DISPATCH
};

pub const DISPATCH_IN_PACKETS: Kernel = Kernel {
    name: "nccl_rs_dispatch_in_packets",
    ..DISPATCH
};

pub const COMBINE_IN_PACKETS: Kernel = Kernel {
    name: "nccl_rs_combine_in_packets",
    ..COMBINE
};

pub const OFFER_CHOICES: Kernel = Kernel {
    name: "nccl_rs_offer_choices",
    parameter_sizes: &[ROUTING_BYTES],
    uses: Call::uses,
    run: |launch| {
        let routing = Call::read(launch).routing;
        for (all, own) in [routing.received_ids, routing.received_weights]
            .into_iter()
            .zip(routing.send_choices())
        {
            part(all, routing.rank, routing.sent_ids.len).write(&bytes(&own));
        }
    },
};

pub const KEEP_OWN_CHOICES: Kernel = Kernel {
    name: "nccl_rs_keep_own_choices",
    run: |launch| {
        let routing = Call::read(launch).routing;
        let arrays = [routing.received_ids, routing.received_weights];
        let own = routing.only_of(routing.rank, &arrays.map(|all| numbers(&all.read())));
        (arrays.iter().zip(own)).for_each(|(all, own)| all.write(&own));
    },
    ..OFFER_CHOICES
};

pub const ADD_RESULTS: Kernel = Kernel {
    name: "nccl_rs_add_results",
    parameter_sizes: &[ROUTING_BYTES, 32, 32],
    uses: Call::uses,
    run: |launch| Call::read(launch).add_results(),
};
