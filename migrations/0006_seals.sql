-- A seal is the hash of an event in the operators' chain. That event holds a digest of the heads that the seal added
-- here, and the chain holds all earlier seals. So one short line, kept elsewhere, fixes every job's log up to then.

create table worker.sealed_heads (
    seal   integer not null,
    job_id bigint not null,
    seq    integer not null,
    hash   bytea not null,
    primary key (job_id, seq)
);
comment on table worker.sealed_heads is 'Append-only: each job''s last event, as the first seal to see it found it.';

create trigger append_only before update or delete or truncate on worker.sealed_heads
    for each statement execute function worker.refuse_change();
alter table worker.sealed_heads enable always trigger append_only;

-- The heads come from one snapshot, so whatever is committing meanwhile belongs to the next seal. The operators' log
-- is locked only at the end, because a pause must never wait for a scan.
create function worker.seal(actor text default null, reason text default null) returns worker.operator_events
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    number integer;
    digest bytea;
    event worker.operator_events;
begin
    perform pg_advisory_xact_lock('worker.sealed_heads'::regclass::integer, 0);
    select count(*) + 1 into number from worker.operator_events o where o.kind = 'sealed';
    with head as (
        insert into worker.sealed_heads
        select number, j.id, j.seq, j.hash from worker.jobs j
        where not exists (select from worker.sealed_heads h where h.job_id = j.id and h.seq = j.seq)
        returning job_id, seq, hash
    ), part as (
        -- In parts, since one value holds at most 1 GB.
        select job_id >> 16 as n, sha256(string_agg(int8send(job_id) || int4send(seq) || hash, '' order by job_id)) as hash
        from head group by 1
    )
    select sha256(coalesce(string_agg(hash, '' order by n), '')) into digest from part;
    perform worker.log_operation('sealed', actor, reason, jsonb_build_object('seal', number, 'heads', encode(digest, 'hex')));
    select * into event from worker.operator_events order by seq desc limit 1;
    return event;
end $$;
revoke all on function worker.seal from public;
