# What `rails db:migrate` calls, without an application around it.
require "logger"
require "active_record"

ActiveRecord::Base.establish_connection(ENV.fetch("DATABASE_URL"))
schema = ActiveRecord::VERSION::MAJOR < 7 ? [ActiveRecord::SchemaMigration] : []
ActiveRecord::MigrationContext.new("migrations", *schema).migrate(ARGV.first&.to_i)
